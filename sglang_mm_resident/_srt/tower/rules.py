"""When a tower is left to stock, and when it runs without graphs. Each rule gives its reason."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel

from sglang_mm_resident._srt import ranks
from sglang_mm_resident._srt.tower.layers import LAYERS, takes_our_attention
from sglang_mm_resident._switches import TOWER
from sglang_mm_resident._vision.tower.forward import Forward
from sglang_mm_resident._vision.tower.parts import Kind
from sglang_mm_resident.kernels._window_attention import LONGEST_WINDOW

# These take the frames' bounds and nothing else that the tower must prepare.
_BACKENDS = ("fa3", "fa4", "triton_attn", "sdpa")
# Several times what the graphs take, since SGLang's own graphs and activations come after them.
_FREE_BYTES_FOR_GRAPHS = 2 << 30

NO_TOWER = "the model has no vision tower that we know on this SGLang"


def why_not_on_this_server() -> str | None:
    exact = get_exec().deterministic
    if not TOWER.on:
        return f"{TOWER.variable}=0"
    if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
        return "SGLANG_VIT_ENABLE_CUDA_GRAPH asks for SGLang's own graphs"
    if exact.enable_deterministic_inference or exact.rl_on_policy_target:
        return "deterministic inference needs SGLang's own kernels"
    return None


def why_not(kind: Kind, owner: Any) -> str | None:
    classes = type(owner).__mro__
    below = classes[: [each.__name__ for each in classes].index(kind.owner)]
    if any(kind.method in vars(each) or not kind.with_subclasses for each in below):
        return f"{type(owner).__name__} has a forward pass or layers of its own"
    parts = kind.parts(owner)
    block, device = parts.blocks[0], parts.convolution.weight.device
    if device.type not in ("cuda", "cpu"):
        return f"the tower is on {device.type}"
    if block.attention.qkv_backend_name not in _BACKENDS:
        return f"the {block.attention.qkv_backend_name} attention backend is not one of {_BACKENDS}"
    if type(block.norm1) not in (torch.nn.LayerNorm, RMSNorm):
        return f"its norm is a {type(block.norm1).__qualname__} that we do not know"
    if block.attention.head_size % 4:
        return f"a head of {block.attention.head_size} does not split between two axes"
    if parts.tiling.window_rows > LONGEST_WINDOW:
        return f"its windows have more than {LONGEST_WINDOW} patches"
    return None


def why_no_graphs_on_this_server(device_type: str) -> str | None:
    if device_type != "cuda":
        return "there is no GPU"
    if cuda_graph_fully_disabled():
        return "the server's CUDA graphs are disabled"
    if get_disagg().disaggregation_mode == "decode" or get_disagg().language_only:
        return "another server encodes the images"
    return None


def why_no_graphs(forward: Forward) -> str | None:
    parts, attention, device = forward.parts, forward.parts.blocks[0].attention, forward.device
    if reason := why_no_graphs_on_this_server(device.type):
        return reason
    free = torch.tensor(torch.cuda.mem_get_info(device)[0], device="cpu")
    if forward.split:
        if reason := ranks.why_out_of_step():
            return reason
        # Graphs pad, so either every rank has them or none does.
        group = get_parallel().tp_group.cpu_group
        torch.distributed.all_reduce(free, torch.distributed.ReduceOp.MIN, group)
    if free < _FREE_BYTES_FOR_GRAPHS:
        return f"less than {_FREE_BYTES_FOR_GRAPHS >> 30} GiB is free beside the KV cache"
    if attention.qkv_backend_name != "fa3" and not takes_our_attention(attention):
        return "they need the fa3 attention backend, or ours"
    modules = [module for root in parts.modules for module in root.modules()]
    layers = [module for module in modules if isinstance(module, LinearBase)]
    if not all(map(LAYERS.is_plain, layers)) or any(hasattr(m, "base_layer") for m in modules):
        return "the tower is quantised or has LoRA layers"
    return None
