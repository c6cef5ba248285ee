"""A second full prefill graph at a few sizes. A mixed step that shares nothing replays stock's."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.model_executor.runner import PrefillCudaGraphRunner

from sglang_mm_resident._engine.runner import Runner, Sharing
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import counters
from sglang_mm_resident._srt.steps.graphs import LABEL

# And the largest. A step below the first is bound by reading the weights, so its padding is free.
SIZES = (128, 256, 640)
# A token takes as long to pass this many weights as a byte of shared keys takes to read again.
_WEIGHTS_A_BYTE = 37


def seams() -> list[Seam]:
    folder = "sglang.srt.model_executor"
    return [
        Seam(
            f"{folder}.runner.prefill_cuda_graph_runner.PrefillCudaGraphRunner",
            SharingPrefillRunner,
            uses=("capture", "_capture_shape", "capture_prepare", "execute", "_shape_key"),
        ),
        Seam(
            f"{folder}.runner_backend.full_cuda_graph_backend.FullCudaGraphBackend.capture_one",
            _label_capture,
            uses=("shape_key",),
        ),
    ]


def sizes_among(captured: Sequence[int]) -> list[int]:
    wanted = (min(size, captured[-1]) for size in (*SIZES, captured[-1]))
    return sorted({captured[bisect.bisect_left(captured, size)] for size in wanted})


class SharingPrefillRunner(PrefillCudaGraphRunner):
    _shared_size = 0  # only while a step that shares is being launched

    def capture(self) -> None:
        groups = self._groups = STATE[Runner].forget_groups()
        self._shared_sizes = sizes_among(self.capture_num_tokens)
        layers = self.layer_model.layers
        # Every expert is counted, which can only make a step slower to accept padding.
        weights = sum(each.numel() for each in layers.parameters()) / len(layers)
        key_bytes = groups.tiling.key_bytes(self.model_runner.dtype.itemsize)
        self._keys_a_token = weights / _WEIGHTS_A_BYTE / key_bytes
        super().capture()

    def _capture_shape(self, num_tokens: int) -> None:
        super()._capture_shape(num_tokens)
        if num_tokens in self._shared_sizes:
            with STATE[Runner].launching(Sharing(0, mixed=True)):
                self.capture_one_shape(num_tokens)

    def capture_prepare(self, num_tokens: int) -> tuple[Any, Any]:
        batch, backend = super().capture_prepare(num_tokens)
        runner = STATE[Runner]
        if runner.sharing and runner.split:
            runner.split.place(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, 0)
        return batch, backend

    def execute(self, forward_batch: Any, **kwargs: Any) -> Any:
        if sharing := (runner := STATE[Runner]).sharing:
            self._shared_size = self._size_that_pays(len(forward_batch.input_ids), sharing.spared)
            runner.sharing = sharing if self._shared_size else None
            counters.SHARED_REPLAYED.add(self._shared_size > 0)
        try:
            return super().execute(forward_batch, **kwargs)
        finally:
            self._shared_size = 0

    def _size_that_pays(self, tokens: int, spared: int) -> int:
        size = super()._pad_to_bucket(tokens, self._shared_sizes)
        padding = size - max(super()._pad_to_bucket(tokens, self.capture_num_tokens), SIZES[0])
        gain = spared - max(padding, 0) * self._keys_a_token
        return size if gain > self._groups.rule.least_keys else 0

    def _pad_to_bucket(self, raw_size: int, buckets: Sequence[int]) -> int:
        return self._shared_size or super()._pad_to_bucket(raw_size, buckets)

    def _shape_key(self, num_tokens: int, forward_batch: Any) -> Any:
        return _labelled(super()._shape_key(num_tokens, forward_batch))


def _labelled(shape_key: Any) -> Any:
    shares = STATE[Runner].shares(mixed=True)
    return dataclasses.replace(shape_key, attention_variant=LABEL) if shares else shape_key


def _label_capture(
    original: Callable[..., None], backend: Any, shape_key: Any, *args: Any, **kwargs: Any
) -> None:
    """The prefill runner makes a capture's key itself, with no place for a variant."""
    original(backend, _labelled(shape_key), *args, **kwargs)
