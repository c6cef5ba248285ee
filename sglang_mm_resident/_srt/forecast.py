"""Asks each feature's rules as far as the flags and the model's config can answer them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang.srt.arg_groups import overrides
from sglang.srt.runtime_context import get_mm, publish

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._features import Verdict
from sglang_mm_resident._srt import moe, positions, replicas
from sglang_mm_resident._srt.media import rules as media_rules
from sglang_mm_resident._srt.media.check import why_not_options
from sglang_mm_resident._srt.media.scheduler import why_not_ahead
from sglang_mm_resident._srt.rotary import rules as rotary_rules
from sglang_mm_resident._srt.steps import rules as step_rules
from sglang_mm_resident._srt.tower import rules as tower_rules
from sglang_mm_resident._switches import FUSE_KV, FUSE_NORM, Switch

Verdicts = dict[str, Verdict]


class Forecast(NamedTuple):
    subject: str
    verdicts: Verdicts


def forecast(server_args: Any) -> Forecast:
    """Takes resolved arguments, and makes them this process's."""
    publish(server_args, role="scheduler")
    config, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    verdicts = {
        "positions": _verdict(positions.why_not(model)),
        **_media(server_args, model),
        **_tower(config, model),
        **_rotary(config, model),
        "mixed": _verdict(step_rules.why_not_mixed_resolved(server_args)),
        **_shared(server_args, config),
        "runs": _verdict(step_rules.why_no_runs(server_args), model="has plain attention"),
        "attention": _verdict(step_rules.why_not_attention_resolved(server_args)),
        "moe": _moe(model),
        "replicas": _verdict(replicas.why_not(server_args)),
    }
    for name in verdicts:
        whole, _, part = name.partition(".")
        if part and verdicts[whole].state == "off":
            verdicts[name] = Verdict("off", f"{whole} is off")
    return Forecast(f"{model.hf_config.model_type} on {config.device}", verdicts)


def _verdict(reason: str | None, *, model: str = "", device: str = "") -> Verdict:
    """`model` and `device` say what the remaining rules will ask of the loaded model or device."""
    if reason:
        return Verdict("off", reason)
    if device:
        return Verdict("undecided", f"on if the device {device}")
    return Verdict("undecided", f"on if the loaded model {model}") if model else Verdict("on")


def _media(server_args: Any, model: Any) -> Verdicts:
    reason = media_rules.why_not_model(model)
    media = _verdict(reason) if reason else Verdict("on", "; ".join(_media_gaps(model)))
    return {"media": media, "media.ahead": _verdict(why_not_ahead(server_args))}


def _media_gaps(model: Any) -> Iterator[str]:
    for modality in ("image", "video"):
        if modality == "video" and not FAMILIES[model.hf_config.model_type].clips:
            yield "images only"
        elif reason := why_not_options((get_mm().mm_process_config or {}).get(modality)):
            yield f"every {modality} is left to stock code: {reason}"


def _tower(config: Any, model: Any) -> Verdicts:
    sees = model.is_multimodal or hasattr(model.hf_config, "vision_config")
    reason = tower_rules.why_not_on_this_server() if sees else tower_rules.NO_TOWER
    return {
        "tower": _verdict(reason, model="has a tower and a vision backend that we know"),
        "tower.graphs": _verdict(
            tower_rules.why_no_graphs_on_this_server(config.device),
            device="has memory to spare, and runs the tower unquantised, on fa3 or our attention",
        ),
    }


def _rotary(config: Any, model: Any) -> Verdicts:
    def fusion(switch: Switch, reason: str | None, needs: str) -> Verdict:
        off = None if switch.on else f"{switch.variable} is off"
        return _verdict(off or rotary_rules.why_no_fusion_on_this_server() or reason, model=needs)

    backends = overrides.attention_backends_of(config)
    return {
        "rotary": _verdict(
            rotary_rules.why_not_on_this_server(model),
            model="has no fused kernel of its own for this device",
        ),
        "rotary.fused_norm": fusion(
            FUSE_NORM,
            rotary_rules.why_not_norm_on_this_server(),
            "has a q/k norm, in a layer that we know",
        ),
        "rotary.fused_kv": fusion(
            FUSE_KV,
            rotary_rules.why_not_kv_on_this_server(*backends),
            "has a plain KV cache, in a layer that we know",
        ),
    }


def _shared(server_args: Any, config: Any) -> Verdicts:
    return {
        "shared": _verdict(step_rules.why_not_shared(config)),
        "shared.decode": _verdict(step_rules.why_no_read_once(server_args)),
    }


def _moe(model: Any) -> Verdict:
    reason = moe.why_not_on_this_server() or (None if model.quantization else moe.NO_EXPERTS)
    return _verdict(reason, model="has experts in FP8 blocks")
