"""The one table of features."""

from collections.abc import Mapping

from sglang_mm_resident._features import FEATURES, Verdict


def render(verdicts: Mapping[str, Verdict]) -> str:
    rows = [("Feature", "State", "Why"), *((f.name, *verdicts[f.name]) for f in FEATURES)]
    names, states = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{n:<{names}}  {state:<{states}}  {why}".rstrip() for n, state, why in rows)
