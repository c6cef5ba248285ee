"""An SGLang plugin that breaks ours inside the workers, to show that the checks notice."""

import sys

WRONGED_DELTA = -42  # a 196 x 196 image, which no other test sends


def in_worker():
    return "sglang.srt.managers.scheduler" in sys.modules


def shift_one_delta():
    if in_worker():
        from sglang_mm_resident._srt.positions import admission

        right = admission.delta_of
        admission.delta_of = lambda mm: right(mm) + (right(mm) == WRONGED_DELTA)


def remove_a_seam():
    if in_worker():
        from sglang.srt.beam_search.coordinator import BeamCoordinator

        del BeamCoordinator._spawn_member_rows
