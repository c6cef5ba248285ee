"""Under --enable-torch-compile, graphs capture the fp32 cos/sin table of an MRoPE module.

SGLang's first eager call then replaces it with a cast copy. Unless something holds on to it, its
memory is reused while the graphs still read it.
"""

from typing import Any

import torch
from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding
from sglang.srt.runtime_context import get_exec

from sglang_mm_resident._srt import flags
from sglang_mm_resident._srt.state import STATE


class _Held(list[torch.Tensor]):
    pass


def prepare(runner: Any) -> None:
    if flags.value(get_exec().graph, "enable_torch_compile"):
        tables = [
            m.cos_sin_cache for m in runner.model.modules() if isinstance(m, MRotaryEmbedding)
        ]
        STATE.of(_Held).extend(tables)
