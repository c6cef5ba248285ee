"""A standalone draft's prefill, on the shifted tokens that SGLang gives it."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.managers import mm_utils
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_mm_resident._srt.compat import MultimodalDataItem, MultimodalInputs
from sglang_mm_resident._srt.fixes import draft_media

PAD, FIRST, LAST = 1_000_001, 2, 6
PROMPT = [7, 8, *[PAD] * 5, 9, 10, 11]
ROWS = torch.arange(100.0, 105).unsqueeze(1).repeat(1, 2)


def embed(start, stop, marked=True):
    """The first lane of the draft's embeddings. A text token's is its id."""
    model = torch.nn.Module()
    table = torch.nn.Embedding.from_pretrained(torch.arange(16.0).unsqueeze(1).repeat(1, 2))
    model.get_input_embeddings = lambda: table
    algorithm = SpeculativeAlgorithm.STANDALONE
    draft_media.prepare(
        SimpleNamespace(is_draft_worker=marked, spec_algorithm=algorithm, model=model)
    )
    item = MultimodalDataItem(
        modality=mm_utils.Modality.IMAGE,
        **{"pad_value": PAD, "offsets": [(FIRST, LAST)], "precomputed_embeddings": ROWS},
    )
    ids, lengths = torch.tensor(PROMPT[start + 1 : stop + 1]), [stop - start]
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=ids,
        **dict.fromkeys(("req_pool_indices", "seq_lens", "out_cache_loc", "seq_lens_sum")),
        mm_inputs=[MultimodalInputs(mm_items=[item])],
        extend_start_loc=torch.tensor([0]),
        extend_seq_lens=torch.tensor(lengths),
        extend_prefix_lens_cpu=[start],
        extend_seq_lens_cpu=list(lengths),
    )
    tower = SimpleNamespace(get_image_feature=pytest.fail)
    embeddings = mm_utils.prepare_mm_inputs(ids, batch, model, {}, tower)
    assert (batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu) == ([start], lengths)
    return embeddings[:, 0].tolist()


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [
        (0, 9, [8, 100, 101, 102, 103, 104, 9, 10, 11]),
        (2, 9, [101, 102, 103, 104, 9, 10, 11]),
        (4, 8, [103, 104, 9, 10]),
        (0, 4, [8, 100, 101, 15]),
        (3, 4, [15]),
    ],
)
def test_each_placeholder_gets_its_own_row(started, start, stop, expected):
    assert embed(start, stop) == expected


def test_stock_fails_when_the_chunk_starts_in_the_image(started):
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|placeholder count"):
        embed(2, 9, marked=False)
