"""Imports run from bench and _srt down to kernels, and no feature imports another."""

import ast
from pathlib import Path

import sglang_mm_resident

PACKAGE = Path(sglang_mm_resident.__file__).parent
OURS = PACKAGE.name
FORBIDDEN = {
    "kernels": ("sglang.", "bench.", *(f"{OURS}.{n}." for n in ("_state", "_vision", "_srt"))),
    "_state": ("sglang.", "bench.", f"{OURS}._srt."),
    "_engine": ("sglang.", "bench.", f"{OURS}._srt."),
    "_vision": ("sglang.", "bench.", f"{OURS}._srt."),
    "_families": ("sglang.", "bench.", f"{OURS}._srt."),
    "_srt": ("bench.", f"{OURS}.bench."),
}


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, f"{prefix}{alias.name}.") for alias in node.names)


def test_each_layer_imports_only_from_below():
    for layer, forbidden in FORBIDDEN.items():
        found = list(imports(PACKAGE / layer))
        assert found
        assert [(path, name) for path, name in found if name.startswith(forbidden)] == []


def test_no_feature_imports_another():
    """`front` is no feature: it lists those that hook the front process."""
    features = {path.parent for path in PACKAGE.glob("_srt/*/__init__.py")}
    features.remove(PACKAGE / "_srt/front")
    for feature in features:
        others = tuple(f"{OURS}._srt.{other.name}." for other in features - {feature})
        assert [(path, name) for path, name in imports(feature) if name.startswith(others)] == []
