"""An SGLang plugin that breaks ours inside the workers, to show that the checks notice."""

import os
import sys
from pathlib import Path

WRONGED_DELTA = -20  # a 140 x 140 image


def environment(directory, action):
    metadata = directory / "saboteur-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: saboteur\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[sglang.srt.plugins]\nsaboteur = {__name__}:{action.__name__}\n"
    )
    return {"PYTHONPATH": os.pathsep.join(map(str, (directory, Path(__file__).parents[2])))}


def in_worker():
    return "sglang.srt.managers.scheduler" in sys.modules


def shift_one_delta():
    if in_worker():
        from sglang_mm_resident._srt import admission

        right = admission.delta_of
        admission.delta_of = lambda mm: right(mm) + (right(mm) == WRONGED_DELTA)


def remove_a_seam():
    if in_worker():
        from sglang.srt.beam_search.coordinator import BeamCoordinator

        del BeamCoordinator._spawn_member_rows
