"""An SGLang plugin that plants the fault named in a file, at each flush of the cache."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch

from tests.server import quick_cpu
from tests.server.saboteur import in_worker

FILE = "TEST_FAULT_FILE"


@contextlib.contextmanager
def rotary_base(model):
    rotary = next(module for module in model.modules() if hasattr(module, "cos_sin_cache"))
    right = rotary.cos_sin_cache.clone()
    with mock.patch.object(rotary, "base", rotary.base * 0.9):
        wrong = rotary._compute_cos_sin_cache()
    rotary.cos_sin_cache[: len(wrong)] = wrong
    yield
    rotary.cos_sin_cache.copy_(right)


def positions_after_an_image(model):
    from sglang_mm_resident._srt.positions import admission

    right = admission.delta_of
    return mock.patch.object(admission, "delta_of", lambda mm: right(mm) + (mm is not None))


def stale_embedding(model):
    """Each image gets the embedding of the first of its size."""
    from sglang_mm_resident._vision.runner import VisionRunner

    keep, first = VisionRunner._keep, {}

    def keep_first(runner, key, rows):
        return keep(runner, key, first.setdefault(rows.shape, rows))

    return mock.patch.object(VisionRunner, "_keep", keep_first)


def token_past_a_stop(model):
    from sglang.srt.managers.req import Req

    update, stopped = Req.update_finish_state, {}

    def stop_late(req, *args):
        if reason := stopped.pop(req.rid, None):
            req.finished_reason, req.finished_len = reason, len(req.output_ids)
            return
        update(req, *args)
        if req.finished() and req.finished_reason.to_json()["type"] == "stop":
            stopped[req.rid] = req.finished_reason
            req.finished_reason = req.finished_len = None

    return mock.patch.object(Req, "update_finish_state", stop_late)


FAULTS = {
    each.__name__: each
    for each in (rotary_base, positions_after_an_image, stale_embedding, token_past_a_stop)
}


def register():
    if not in_worker():
        return
    from sglang.srt.managers.scheduler import Scheduler

    quick_cpu.install()
    flush, planted = Scheduler.flush_cache, contextlib.ExitStack()

    @torch.no_grad()
    def flush_and_plant(scheduler, *args, **options):
        planted.close()
        if fault := FAULTS.get(Path(os.environ[FILE]).read_text()):
            planted.enter_context(fault(scheduler.tp_worker.model_runner.model))
        return flush(scheduler, *args, **options)

    Scheduler.flush_cache = flush_and_plant
