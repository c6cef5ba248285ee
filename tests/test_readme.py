"""The README's table of models says what the code does."""

import importlib
import re

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._vision.tower.kinds import KINDS

NEWEST = "1.0.1"


def documented(readme):
    section = readme.partition("\n## Models\n")[2].partition("\n## ")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| ")]
    (_, *columns), *rows = ([cell.strip() for cell in line] for line in lines)
    return {
        model_type: dict(zip(columns, cells, strict=True))
        for names, *cells in rows
        for model_type in re.findall("`(.+?)`", names)
    }


def tower_kind(model_type):
    """That of the nearest module from which SGLang's model inherits."""
    module = importlib.import_module(f"sglang.srt.models.{model_type.replace('5_moe', '5')}")
    model = module.EntryClass[0] if isinstance(module.EntryClass, list) else module.EntryClass
    kinds = {f"sglang.srt.models.{kind.module}": kind for kind in KINDS}
    return next(filter(None, (kinds.get(base.__module__) for base in model.__mro__)), None)


def row(model_type, family):
    served, tower = NEWEST if family.needs_sglang_1 else "Yes", tower_kind(model_type)
    return {
        "Images": served,
        "Video": served if family.clips else "No",
        "Vision tower": "No" if tower is None else served if tower.on_oldest else NEWEST,
        "Mixed steps": NEWEST,
        "Shared prefixes": NEWEST,
    }


def test_the_table_of_models_is_the_codes(pytestconfig):
    table = documented((pytestconfig.rootpath / "README.md").read_text())
    assert table == {name: row(name, family) for name, family in FAMILIES.items()}
