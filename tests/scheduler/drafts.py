"""The speculative steps of a decoding batch, through SGLang's own input classes."""

import inspect

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.eagle_info import EagleDraftExtendInput, EagleDraftInput
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout


def draft_decode(rig, batch, branches=2):
    draft = EagleDraftInput()
    draft.positions = batch.seq_lens.repeat_interleave(branches)
    draft.num_tokens_per_req = branches
    return rig.speculate(batch, ForwardMode.DECODE, draft, [branches] * len(batch.reqs))


def verify(rig, batch, depths=(0, 1, 1, 2)):
    """Siblings in a tree share a depth, so `seq_lens - 1` plus an offset would not do."""
    indices = (batch.seq_lens[:, None] + batch.seq_lens.new_tensor(depths)).flatten()
    tree = DFlashVerifyInput(torch.zeros_like(indices), indices, len(depths))
    return rig.speculate(batch, ForwardMode.TARGET_VERIFY, tree, [len(depths)] * len(batch.reqs))


def ragged_verify(rig, batch, widths, padding=3):
    rows = zip(batch.seq_lens.tolist(), widths, strict=True)
    indices = [end + i for end, width in rows for i in range(width)] + [0] * padding
    indices = batch.seq_lens.new_tensor(indices)
    layout = RaggedVerifyLayout.from_verify_lens(
        verify_lens_cpu=widths, device=rig.device, grid=[len(indices)]
    )
    chain = DFlashVerifyInput(torch.zeros_like(indices), indices, max(widths))
    chain.ragged_verify_layout = layout
    passed = "ragged_verify_layout" in inspect.signature(ForwardBatch.init_new).parameters
    options = {"ragged_verify_layout": layout} if passed else {}
    return rig.speculate(batch, ForwardMode.TARGET_VERIFY, chain, widths, **options)


def draft_extend(rig, batch, tokens=4):
    widths = [tokens] * len(batch.reqs)
    return rig.speculate(batch, ForwardMode.DRAFT_EXTEND_V2, EagleDraftExtendInput(), widths)
