"""What a step does on the host, shown by counting and not by timing."""

import sys
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.aot import capture
from tests.scheduler.bare_steps import step_of

SIZES = (1, 1024)
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__index__", "nonzero"}


class Unreadable:
    def _refuse(self, *args):
        raise AssertionError("the request list was read")

    __iter__ = __getitem__ = __len__ = __bool__ = _refuse


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


class Calls(TorchFunctionMode):
    """Sees `.to` and `.tolist` too, which on a CPU never reach the dispatcher."""

    def __init__(self):
        super().__init__()
        self.names, self.copies = Counter(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__] += 1
        if function.__name__ == "to":
            self.copies.append((args[0].nbytes // 8, (kwargs or {}).get("non_blocking")))
        return function(*args, **kwargs or {})


def prepared(rig, kind, size):
    return step_of(kind, size, str(rig.device))


def lines_run(call):
    lines = 0

    def trace(frame, event, arg):
        nonlocal lines
        lines += "sglang" in frame.f_code.co_filename
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("kind", ["decode", "speculative"])
def test_steady_step_is_the_same_few_ops_at_any_batch_size(rig, kind):
    work = []
    for size in SIZES:
        step = prepared(rig, kind, size)
        ours, want = step.bind(), step.bind(stock=True)()
        step.batch.reqs = step.batch.multimodal_inputs = Unreadable()
        step.batch.seq_lens_cpu = step.batch.req_pool_indices_cpu = Unreadable()
        assert torch.equal(ours(), want)
        with Calls() as calls, Ops() as ops:
            launches = capture(ours)
        assert not calls.copies and not calls.names.keys() & {*READS, "tensor"}
        if rig.backend == "triton":
            assert (len(launches), ops.names) == (1, ["new_empty"])
        work.append((ops.names, lines_run(lambda call=ours: capture(call))))
    assert work[0] == work[1]


def test_the_probes_catch_stock(rig):
    step = prepared(rig, "decode", 32)
    stock = step.bind(stock=True)
    assert lines_run(stock) > 2 * lines_run(prepared(rig, "decode", 1).bind(stock=True))
    with Calls() as calls:
        stock()
    assert calls.names.keys() & READS
    step.batch.multimodal_inputs = Unreadable()
    with pytest.raises(AssertionError, match="request list was read"):
        stock()


@pytest.mark.parametrize(
    ("kind", "size", "words"),
    [("prefill", 32, 32 * (3 * 512 + 2)), ("mixed", 1024, 3 * 1227 + 2), ("text prefill", 32, 0)],
)
def test_prefill_sends_only_prompt_tables_and_deltas_in_one_copy(started, kind, size, words):
    started.reset("triton")
    step = prepared(started, kind, size)
    with Calls() as calls:
        capture(step.bind())
    assert calls.copies == [(words, True)] * bool(words)


def test_mixed_step_does_no_host_work_for_its_decode_rows(rig):
    calls = [prepared(rig, "mixed", size).bind() for size in SIZES]
    small, large = (lines_run(lambda call=call: capture(call)) for call in calls)
    assert small == large


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["decode", "speculative", "prefill", "mixed"])
def test_no_step_synchronises_the_gpu(rig, kind):
    step = prepared(rig, kind, 32)
    ours = step.bind()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = ours()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, step.bind(stock=True)())
