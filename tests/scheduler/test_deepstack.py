"""The buffer that carries deepstack features into a prefill graph. Replay itself needs a GPU."""

import contextlib
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as stock

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.fixes import prefill_deepstack as deepstack

HIDDEN, LEVELS, TOKENS = 4, 3, 8


def test_a_graph_reads_each_steps_own_features(started):
    if compat.IS_1:
        assert hasattr(stock, "_refresh_deepstack_replay_slot") and not deepstack.seams()
        return
    model, graphs = torch.nn.Module(), object.__new__(stock.PrefillCudaGraphRunner)
    model.num_deepstack_embeddings = LEVELS
    config, embeds = SimpleNamespace(hidden_size=HIDDEN), torch.zeros(TOKENS, HIDDEN)
    slot = SimpleNamespace(slice_for=lambda *_: embeds)
    batch, captured = SimpleNamespace(input_ids=range(6), input_embeds=embeds), {}
    vars(graphs).update(
        model_runner=SimpleNamespace(
            model=model, model_config=config, dtype=torch.float32, device="cpu"
        ),
        layer_model=model,
        max_num_tokens=TOKENS,
        model_context=contextlib.nullcontext,
        buffer_registry=SimpleNamespace(get_slot=lambda _: slot),
        _input_embeds_arg_idx=None,
        _capture=lambda: captured.update(
            stock._build_layer_model_forward_kwargs(model, batch, None)
        ),
    )
    graphs.capture()
    for rows in (6, 2, 0):
        features = torch.rand(rows, LEVELS * HIDDEN)
        given = {"input_deepstack_embeds": features} if rows else {}
        graphs._fill_input_embeds_slot((), {"input_embeds": embeds, **given}, 6)
        padded = torch.nn.functional.pad(features, (0, 0, 0, 6 - rows))
        assert torch.equal(captured["input_deepstack_embeds"], padded)
