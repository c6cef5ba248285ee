"""Gives a prefill step its embeddings: from the store, or else from pixels through the tower."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.media.item import spec_of
from sglang_mm_resident._state.embeddings import EmbeddingStore
from sglang_mm_resident._state.staging import upload
from sglang_mm_resident.kernels._patchify.op import patchify

_UPLOADED = status.Counter("media.uploaded_bytes", "Pixel bytes handed to the device")
_ENCODED = status.Counter("media.encoded_tokens", "Tokens out of the vision tower")
_HITS = status.Counter("media.store_hits", "Images and frames whose embedding was in the store")
_EVICTIONS = status.Counter("media.store_evictions", "Embeddings evicted from the store")
_BYTES = status.Level("media.store_bytes", "Bytes of embeddings in the store")


class Piece(NamedTuple):
    """What the tower encodes on its own: an image, or one step of a clip."""

    item: Any
    step: int
    tokens: int
    # The part of it that lies in this chunk of the prompt.
    start: int
    stop: int


def pieces_of(item: Any, chunk_start: int, chunk_stop: int) -> Iterator[Piece]:
    spans = item.offsets
    if spans[-1][1] < chunk_start or spans[0][0] >= chunk_stop:
        return
    tokens, firsts = spans[0][1] + 1 - spans[0][0], [first for first, _ in spans]
    if item.is_video() and len(spans) == 1:
        tokens //= int(item.video_grid_thw[0, 0])
        firsts = list(range(firsts[0], spans[0][1] + 1, tokens))
    for step, first in enumerate(firsts):
        start, stop = max(chunk_start - first, 0), min(chunk_stop - first, tokens)
        if start < stop:
            yield Piece(item, step, tokens, start, stop)


def _names(tower: Any, pieces: Sequence[Piece]) -> tuple[Hashable, list[Hashable]]:
    """Of the pieces together, and of each. A draft model may have a tower of its own."""
    model = id(getattr(tower, "__self__", None))
    return (model, pieces[0].item.is_video()), [(model, p.item.identity, p.step) for p in pieces]


class Encoder:
    """One for a scheduler process."""

    def __init__(self, budget: int, dtype: torch.dtype) -> None:
        self.store, self._dtype = EmbeddingStore(budget), dtype
        # What the next step needs, whatever the store keeps: by tower and modality, then by piece.
        self._held: dict[Hashable, dict[Hashable, torch.Tensor]] = {}
        for counter in (_UPLOADED, _ENCODED, _HITS, _EVICTIONS):
            counter.add(0)
        _BYTES.set(0)

    def clear(self) -> None:
        self.store.clear()
        self._held.clear()
        _BYTES.set(0)

    def embed(
        self, tower: Callable[..., torch.Tensor], pieces: Sequence[Piece], device: torch.device
    ) -> list[torch.Tensor]:
        """Each piece's rows. `tower` is the model's function for the pieces' one modality."""
        self.hold(tower, pieces, device)
        group, keys = _names(tower, pieces)
        held, pairs = self._held[group], list(zip(keys, pieces, strict=True))
        # The next chunk begins in the pieces that this one cuts short.
        self._held[group] = {key: held[key] for key, piece in pairs if piece.stop < piece.tokens}
        return [held[key][piece.start : piece.stop] for key, piece in pairs]

    def hold(
        self, tower: Callable[..., torch.Tensor], pieces: Sequence[Piece], device: torch.device
    ) -> int:
        """Has just these pieces ready for `embed`. Returns how many tokens it had to encode."""
        group, keys = _names(tower, pieces)
        before = self._held.get(group, {})
        held: dict[Hashable, torch.Tensor] = {}
        missed: dict[Hashable, Piece] = {}
        for key, piece in zip(keys, pieces, strict=True):
            if (rows := before.get(key)) is not None:
                held[key] = rows
            elif (rows := self.store.get(key)) is not None:
                held[key] = rows
                _HITS.add()
            else:
                missed[key] = piece
        if missed:
            encoded = self._encode(tower, list(missed.values()), device)
            for (name, piece), rows in zip(missed.items(), encoded, strict=True):
                # A view would keep the whole batch alive.
                held[name] = rows = rows.clone()
                _EVICTIONS.add(self.store.put(name, rows, frame=piece.item.is_video()))
            _BYTES.set(self.store.bytes)
        self._held[group] = held
        return sum(piece.tokens for piece in missed.values())

    def _encode(
        self, tower: Callable[..., torch.Tensor], pieces: list[Piece], device: torch.device
    ) -> Sequence[torch.Tensor]:
        first = pieces[0].item
        spec = spec_of(first)
        frames = [p.item.feature[p.step * spec.temporal :][: spec.temporal] for p in pieces]
        grids = [[1, part.shape[1] // spec.patch, part.shape[2] // spec.patch] for part in frames]
        ends = [0, *itertools.accumulate(rows * columns for _, rows, columns in grids)]
        patches = torch.empty((ends[-1], spec.width), dtype=self._dtype, device=device)
        for part, start, stop in zip(upload(frames, device), ends, ends[1:], strict=False):
            patchify(part, patches[start:stop], spec)
        # An item of our own: SGLang would copy the patches back from one of the request's.
        batch = compat.MultimodalDataItem(
            modality=first.modality,
            feature=patches,
            model_specific_data={f"{first.modality.name.lower()}_grid_thw": torch.tensor(grids)},
        )
        embedding = tower([batch])
        _UPLOADED.add(sum(part.nbytes for part in frames))
        _ENCODED.add(len(embedding))
        return embedding.split([piece.tokens for piece in pieces])
