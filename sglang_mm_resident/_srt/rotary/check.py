"""The start-up check of the MRoPE kernel on the worker's device, against its twin on the CPU."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding.mrope import Ernie4_5_VLRotaryEmbedding, MRotaryEmbedding

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._switches import FUSE_KV, Switch
from sglang_mm_resident.kernels._checks import INTEGERS
from sglang_mm_resident.kernels._mrope.op import apply_mrope, apply_mrope_twin

_CACHE_SLOTS = 6
# The last row, the padding row and an ordinary one.
_SLOTS = (_CACHE_SLOTS - 1, 0, 2)
# Where products cancel, their fp32 error outweighs the result's own rounding step.
_FP32_ERROR = 2e-5

Named = dict[str, torch.Tensor]


def layout_of(rotary: MRotaryEmbedding) -> dict[str, Any]:
    """`apply_mrope`'s keyword arguments for this module."""
    layout = None
    if isinstance(rotary, Ernie4_5_VLRotaryEmbedding):
        layout = "ernie"
    elif rotary.mrope_interleaved and rotary.mrope_interleaved_glm:
        layout = "glm"
    return {
        "head_size": rotary.head_size,
        "sections": rotary.mrope_section,
        "interleaved": layout is None and bool(rotary.mrope_interleaved),
        "neox": rotary.is_neox_style,
        "layout": layout,
    }


@dataclass(frozen=True)
class LayerShape:
    """What selects a compiled kernel; the token count does not."""

    rotary: Any = field(repr=False)
    widths: tuple[int, ...]  # of q, k and v
    dtype: torch.dtype
    device: torch.device
    norm_dtypes: tuple[torch.dtype, ...]
    writes_kv: bool = False

    @classmethod
    def of(cls, runner: Any, layer: Any, norm: bool = False) -> "LayerShape":
        heads = (layer.attn.tp_q_head_num, layer.attn.tp_k_head_num, layer.attn.tp_k_head_num)
        widths = tuple(count * layer.rotary_emb.head_size for count in heads)
        dtypes = (layer.q_norm.weight.dtype, layer.k_norm.weight.dtype) if norm else ()
        return cls(layer.rotary_emb, widths, runner.dtype, torch.device(runner.device), dtypes)

    def check(self, table: torch.Tensor, switch: Switch) -> None:
        host_table = table.cpu()
        slot_dtypes = INTEGERS if self.writes_kv else (None,)
        # Stock's unfused norm hands over q and k as tensors of their own.
        packings = (True,) if self.norm_dtypes or self.writes_kv else (True, False)
        with selfcheck.checking("MRoPE", switch, self):
            for case in itertools.product(INTEGERS, slot_dtypes, packings):
                expected = self._inputs(*case)
                actual = {name: x.to(self.device, copy=True) for name, x in expected.items()}
                self._run(apply_mrope, actual, table)
                self._run(apply_mrope_twin, expected, host_table)
                for name, right in expected.items():
                    selfcheck.require_close(name, actual[name], right, _FP32_ERROR)

    def warm(self, buffers: Named) -> None:
        """Compiles for the real KV buffers: Triton specialises on their alignment and size too."""
        with selfcheck.checking("MRoPE", FUSE_KV, self):
            for position_dtype, slot_dtype in itertools.product(INTEGERS, repeat=2):
                inputs = self._inputs(position_dtype, slot_dtype, packed=True)
                inputs["slots"].zero_()  # the padding row, which is never written
                on_device = {name: x.to(self.device) for name, x in inputs.items()}
                self._run(apply_mrope, on_device | buffers, self.rotary.cos_sin_cache)

    def _inputs(self, position_dtype: Any, slot_dtype: Any, packed: bool) -> Named:
        seeded: dict[str, Any] = {"generator": selfcheck.generator(), "device": "cpu"}

        def normal(*shape: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            return torch.randn(shape, **seeded).to(dtype)

        size, rows, tokens = self.rotary.head_size, len(self.rotary.cos_sin_cache), len(_SLOTS)
        tensors = {"positions": torch.randint(rows, (3, tokens), dtype=position_dtype, **seeded)}
        tensors["positions"][:, 0] = rows - 1
        if packed:
            tensors["qkv"] = normal(tokens, sum(self.widths))
        else:
            tensors["q"], tensors["k"] = (normal(tokens, n) for n in self.widths[:2])
        for name, dtype in zip(("q_norm_weight", "k_norm_weight"), self.norm_dtypes, strict=False):
            tensors[name] = normal(size, dtype=dtype)
        if self.writes_kv:
            tensors["slots"] = torch.tensor(_SLOTS, dtype=slot_dtype, device="cpu")
            for name in ("key_buffer", "value_buffer"):
                tensors[name] = normal(_CACHE_SLOTS, self.widths[1] // size, size)
        return tensors

    def _run(self, rotate: Callable[..., None], tensors: Named, table: torch.Tensor) -> None:
        given = dict(tensors)
        if "qkv" in given:
            given["q"], given["k"], v = given.pop("qkv").split(self.widths, dim=-1)
            if self.writes_kv:
                given["v"] = v
        rotate(**given, cos_sin_cache=table, **layout_of(self.rotary))
