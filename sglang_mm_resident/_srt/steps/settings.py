"""Turns mixed steps and our attention into SGLang's settings, once it has resolved its limits."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import overrides
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.model_executor.cuda_graph_config import Phase, with_phase

from sglang_mm_resident._engine import sizes
from sglang_mm_resident._srt.known import OUR_BACKEND
from sglang_mm_resident._srt.steps import rules
from sglang_mm_resident._switches import ATTENTION, MIXED

logger = logging.getLogger(__name__)

# Each slot holds a page table as long as the context.
_MOST_GRAPH_SLOTS = 512
# SGLang's own on Hopper. A user's larger chunk speeds up lone prompts, and must not stall streams.
_USUAL_CHUNK = 8192


def register() -> None:
    if MIXED.on or ATTENTION.on:
        register_resolution_hook("handle_model_capability_adjustments")(_resolve)


def step_limits(server_args: Any) -> tuple[int, int]:
    """The most tokens in a step, which are those of the largest graph, and the most tower work."""
    config = overrides.resolving_view(server_args)
    tokens = min(max(config.cuda_graph_config.prefill.bs), config.chunked_prefill_size)
    return tokens, sizes.tower_work(_chunk(server_args))


def _chunk(server_args: Any) -> int:
    if given := server_args.chunked_prefill_size:
        return min(given, _USUAL_CHUNK)
    return overrides.resolving_view(server_args).chunked_prefill_size


def _resolve(server_args: Any, previous: Callable[[Any], None]) -> None:
    previous(server_args)
    # Each worker reports any reason.
    if not rules.why_not_attention(server_args):
        ours = dict.fromkeys(rules.BACKEND_FLAGS, OUR_BACKEND)
        overrides.declare_resolution(server_args, ATTENTION.variable, **ours)
    if not rules.why_not_mixed(server_args):
        _resolve_mixed(server_args)


def _resolve_mixed(server_args: Any) -> None:
    config, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    locked = server_args._cuda_graph_config_locked
    given = {key for phase, key in locked if phase == Phase.PREFILL}
    ours = _prefill_graphs(config, model, given, _chunk(server_args))
    kept = [f"the prefill graphs' {key}" for key in sorted(given & ours.keys())]
    changes = {key: value for key, value in ours.items() if key not in given}
    settings = {"cuda_graph_config": with_phase(config.cuda_graph_config, Phase.PREFILL, **changes)}
    if server_args.prefill_decode_interval is None:
        settings["prefill_decode_interval"] = 0
    else:
        kept.append("--prefill-decode-interval")
    # A mixed step would give its decode rows no drafts, so there the pieces take turns with them.
    if not config.speculative_algorithm:
        settings |= {"enable_mixed_chunk": True, **_decode_backend(server_args, config)}
    if rules.has_linear_layers(model) and rules.has_graphs(config):
        # Outside a graph, each linear layer costs the host a millisecond. Only Triton's fit in one.
        os.environ.setdefault("SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND", "1")
        if not config.linear_attn_prefill_backend:
            settings["linear_attn_prefill_backend"] = config.linear_attn_backend
    overrides.declare_resolution(server_args, MIXED.variable, **settings)
    if kept:
        logger.warning("mm_resident: mixed steps keep what you set: %s", ", ".join(kept))


def _decode_backend(server_args: Any, config: Any) -> dict[str, str]:
    """On Hopper, SGLang decodes Qwen3-VL with FlashInfer, which plans each step on the host."""
    unset = server_args.attention_backend is server_args.decode_attention_backend is None
    split = overrides.attention_backends_of(config) == ("fa3", "flashinfer")
    return {"decode_attention_backend": "fa3"} if unset and split else {}


def _prefill_graphs(config: Any, model: Any, given: set[str], chunk: int) -> dict[str, Any]:
    graphs = config.cuda_graph_config
    if "bs" in given:
        tokens = max(graphs.prefill.bs)
    elif "max_bs" in given:
        tokens = graphs.prefill.max_bs
    else:
        tokens = sizes.largest_step(model.hf_text_config, chunk, config.tp_size)
    return {
        "backend": rules.prefill_graph_backend(config, model),
        "max_bs": tokens,
        "bs": sizes.graph_sizes(tokens),
        "full_prefill_max_req": min(graphs.decode.max_bs, _MOST_GRAPH_SLOTS),
    }
