"""`apply_mrope` as an operator: its errors, and how tracers and graph capture see it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from sglang_mm_resident.kernels import _backend, apply_mrope
from sglang_mm_resident.kernels._launcher import Launch
from sglang_mm_resident.kernels._mrope.op import apply_mrope_twin, checked_call
from tests.kernels import aot
from tests.kernels.mrope_cases import CASES, kernel_and_twin, make_call, run_and_judge

CASE = CASES["head-64"]
FUSED = {"norm": True, "kv_write": True}

BAD_CALLS = [
    ("q", lambda q: q.unflatten(1, (-1, 64)), r"q must have shape \(tokens, heads \* head_size\)"),
    ("q", lambda q: q[:, :100], "q is 100 wide, not a multiple of head_size 64"),
    ("q", lambda q: q[:, ::2], "each row of q must be contiguous"),
    ("q", torch.Tensor.double, "q must be torch.float16 or .*, not torch.float64"),
    ("k", torch.Tensor.half, "k must be torch.float32, not torch.float16"),
    ("k", lambda k: k[:2], r"k must have shape \(3, .*\), not \(2, "),
    ("k", lambda k: k[:, :0], "k is 0 wide"),
    ("head_size", lambda _: 0, "head_size must be a positive integer"),
    ("head_size", lambda _: 32, r"no wider than head_size 32, but it is \(\d+, 64\)"),
    ("positions", torch.Tensor.float, "positions must be torch.int32 or torch.int64"),
    ("positions", lambda p: p[:2], r"positions must have shape \(3, 3\), not \(2, 3\)"),
    ("positions", lambda p: p.to("meta"), "positions must be on .*, not meta"),
    ("cos_sin_cache", lambda c: c[:0], "cos_sin_cache must have a row"),
    ("cos_sin_cache", lambda c: c[:, :63], "twice as wide as sections"),
    ("cos_sin_cache", torch.Tensor.long, "cos_sin_cache must be torch.float16"),
    ("cos_sin_cache", torch.Tensor.t, "each row of cos_sin_cache must be contiguous"),
    ("sections", lambda _: [16, 24, 24], r"twice as wide as sections \[16, 24, 24\]"),
    ("sections", lambda _: [16, 16], "three sizes"),
    ("sections", lambda _: [-8, 20, 20], "three sizes"),
    ("layout", lambda _: "qwen", "layout must be one of None, 'glm', 'ernie', not 'qwen'"),
    ("layout", lambda _: "ernie", "equal height and width sections"),
    ("k_norm_weight", lambda _: None, "k_norm_weight must be a tensor"),
    ("q_norm_weight", lambda w: w[:32], r"q_norm_weight must have shape \(64\)"),
    ("q_norm_weight", lambda w: w.repeat(2)[::2], "q_norm_weight must be contiguous"),
    ("slots", lambda _: None, "slots must be a tensor"),
    ("slots", lambda s: s[:2], r"slots must have shape \(3\)"),
    ("v", torch.Tensor.half, "v must be torch.float32"),
    ("key_buffer", torch.Tensor.half, "key_buffer must be torch.float32"),
    ("key_buffer", lambda b: b[:, :1], "key_buffer must have slots of 128 elements"),
    ("key_buffer", lambda b: b.transpose(1, 2), "each row of key_buffer must be contiguous"),
    ("value_buffer", lambda b: b[:4], "the same number of slots"),
    ("q", torch.Tensor.tolist, "q must be a tensor, not list"),
    ("positions", torch.Tensor.tolist, "positions must be a tensor, not list"),
    ("slots", lambda s: s.cpu().numpy(), "slots must be a tensor, not ndarray"),
    ("k", lambda _: None, "k must be a tensor, not NoneType"),
    ("sections", lambda _: None, "sections must be three sizes, not None"),
    ("head_size", float, "head_size must be a positive integer, not 64.0"),
    ("norm_eps", lambda _: -9, "norm_eps must be a finite number, at least 0, not -9"),
    ("norm_eps", lambda _: float("nan"), "norm_eps must be a finite number"),
    ("norm_eps", str, "norm_eps must be a finite number"),
]


@kernel_and_twin
@pytest.mark.parametrize(("name", "spoil", "message"), BAD_CALLS)
def test_a_bad_call_names_its_cause_even_after_a_good_one(rotate, name, spoil, message, device):
    call, _ = make_call(CASE, device, torch.float32, **FUSED)
    aot.capture(lambda: apply_mrope(**call))
    with pytest.raises(ValueError, match=message):
        rotate(**call | {name: spoil(call[name])})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda call: call["q"][:1].expand(3, -1), "the elements of q overlap"),
        ("k", lambda call: call["q"][:, -128:], "q overlaps k"),
        ("v", lambda call: call["k"], "k overlaps v"),
        ("value_buffer", lambda call: call["key_buffer"], "key_buffer overlaps value_buffer"),
    ],
)
def test_overlap_is_refused_even_after_a_good_call_of_the_same_layout(name, spoil, message, device):
    call, _ = make_call(CASE, device, torch.float32, **FUSED)
    apply_mrope(**call)
    with pytest.raises(ValueError, match=message):
        apply_mrope(**call | {name: spoil(call)})


def test_layouts_take_turns(device):
    # On a GPU, each repeat of a layout goes straight to the compiled kernel.
    for tokens, fused in [(2, {}), (2, {}), (3, FUSED), (3, FUSED), (2, {})]:
        run_and_judge(
            apply_mrope, CASE, make_call(CASE, device, torch.bfloat16, tokens=tokens, **fused)[0]
        )


def test_a_repeated_layout_may_change_its_alignment(device):
    call, guards = make_call(CASE, device, torch.bfloat16)
    memory = guards(torch.randn(call["q"].numel() + 8).bfloat16())
    for skip in (0, 8, 1, 1, 0):
        q = memory[skip:][: call["q"].numel()].view(call["q"].shape)
        run_and_judge(apply_mrope, CASE, call | {"q": q})
    guards.check()


@pytest.mark.parametrize(("tokens", "launches"), [(0, 0), (1, 1), (5, 1)])
def test_everything_is_one_launch(tokens, launches, device):
    call, _ = make_call(CASE, device, torch.bfloat16, tokens=tokens, **FUSED)
    assert len(aot.capture(lambda: apply_mrope(**call))) == launches


def test_a_device_without_triton_gets_the_twin(monkeypatch):
    monkeypatch.setattr(_backend, "INTERPRETING", False)
    monkeypatch.setattr(Launch, "__call__", None)
    call, _ = make_call(CASE, torch.device("cpu"), torch.bfloat16, **FUSED)
    call["q_norm_weight"] = torch.nn.Parameter(call["q_norm_weight"])
    run_and_judge(apply_mrope, CASE, call)


def test_the_twin_reads_no_value_on_the_host():
    call, _ = make_call(CASE, torch.device("cpu"), torch.bfloat16, **FUSED)
    # A meta tensor has no values, so any sync would raise.
    call = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in call.items()}
    assert apply_mrope_twin(**call) is None


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [{}, FUSED], ids=["plain", "fused"])
def test_under_torch_compile_the_tensors_really_change(fused, backend, device):
    def layer(qkv, call):
        q, k, v = (qkv * one).split([896, 128, 128], dim=1)
        apply_mrope(**call | {"q": q, "k": k} | ({"v": v} if fused else {}))
        return q * 1, k * 1

    def rotate(q, k, **call):
        qkv = torch.cat([q, k, call.get("v", k)], dim=1)
        for target, result in zip((q, k), compiled(qkv, call), strict=True):
            target.copy_(result)

    one = torch.ones(1152, dtype=torch.bfloat16, device=device)
    # Both backends make the graph functional, so they lose a change that is not declared.
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for tokens in (1, 3):
        call, _ = make_call(CASE, device, torch.bfloat16, tokens=tokens, **fused)
        for name in {"key_buffer", "value_buffer"} & call.keys():
            call[name] = call[name].clone()
        run_and_judge(rotate, CASE, call)


def test_the_traced_op_changes_none_of_its_arguments(device):
    call, _ = make_call(CASE, device, torch.bfloat16, **FUSED)
    tensors = [x.clone() for x in checked_call(**call)[0]]
    arguments = (*tensors, CASE.head_size, CASE.sections, False, True, None, 1e-6)
    op = torch.ops.sglang_mm_resident.apply_mrope.default
    results = torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
    assert set(results.values()) == {"SUCCESS"}


def test_a_trace_records_the_op(device):
    call, _ = make_call(CASE, device, torch.bfloat16)
    graph = make_fx(lambda q: apply_mrope(**call | {"q": q}))(call["q"]).graph
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    assert targets[0] == torch.ops.sglang_mm_resident.apply_mrope.default


@pytest.mark.gpu
def test_a_captured_graph_replays_on_new_values(device):
    call, _ = make_call(CASE, device, torch.bfloat16, **FUSED)
    apply_mrope(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        apply_mrope(**call)
    call["positions"].copy_(call["positions"].flip(1))
    call["slots"].copy_(call["slots"].flip(0))
    run_and_judge(lambda **_: graph.replay(), CASE, call)
