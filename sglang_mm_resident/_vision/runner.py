"""The vision runner: says what pieces of media would cost, encodes them, and gathers their rows.

What it does depends on the order of calls alone, so tensor-parallel ranks stay in step.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sglang_mm_resident._state.staging import upload
from sglang_mm_resident._vision.store import EmbeddingStore
from sglang_mm_resident._vision.tower.layout import Frames
from sglang_mm_resident._vision.tower.tower import Tower
from sglang_mm_resident.kernels._patchify import PatchSpec, patchify


class PieceKey(NamedTuple):
    identity: Hashable
    step: int
    video: bool


class Piece(NamedTuple):
    """What the tower encodes on its own: an image, or one step of a clip."""

    key: PieceKey
    pixels: torch.Tensor  # all of its image's or clip's frames
    spec: PatchSpec
    first: int  # the index of its first token in the prompt
    tokens: int
    # The part of it that lies in the range that was asked for.
    start: int
    stop: int


class RunnerCounters(NamedTuple):
    uploaded_bytes: Callable[[int], None]
    encoded_tokens: Callable[[int], None]
    encoded_ahead: Callable[[int], None]
    hits: Callable[[int], None]
    evictions: Callable[[int], None]
    encoded_again: Callable[[int], None]
    store_bytes: Callable[[int], None]


@dataclass(eq=False)
class VisionRunner:
    """One for each model. A draft model's shares the target's store."""

    model: object
    store: EmbeddingStore
    dtype: torch.dtype
    device: torch.device
    counters: RunnerCounters
    # The pieces of a request's media items that lie in a range of its prompt, in order.
    pieces: Callable[[Iterable[Any], int, int], list[Piece]]
    tower: Tower | None
    stock_tower: Callable[[torch.Tensor, Frames, PatchSpec], torch.Tensor]  # if ours is None
    # Graphs share their buffers, so work outside a step must go on the stream that steps use.
    step_stream: Callable[[], AbstractContextManager[Any]]
    # Whether the tower may run outside a step, as in `encode` and `advance`.
    runs_ahead: bool = False
    # Whatever the store keeps: what the next step needs, and what `advance` has finished.
    _held: dict[PieceKey, torch.Tensor] = field(default_factory=dict)
    _advanced: dict[PieceKey, torch.Tensor] = field(default_factory=dict)
    _paused: tuple[PieceKey, Iterator[tuple[float, torch.Tensor]]] | None = None
    _encoded_tokens: int = 0

    def missing(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Those that the tower has yet to encode, each once. Asking changes nothing."""
        return [
            piece
            for key, piece in {piece.key: piece for piece in pieces}.items()
            if not (key in self._held or key in self._advanced or (self, key) in self.store)
        ]

    def work(self, piece: Piece) -> float:
        """Its tokens, and more for a large piece, whose attention grows with their square."""
        return sum(self.tower.block_work(piece.tokens)) if self.tower else piece.tokens

    def encode(self, pieces: Sequence[Piece]) -> None:
        """Has the next step's pieces ready."""
        with self._ahead_of_step() if self.missing(pieces) else nullcontext():
            self._hold(pieces)

    def gather(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """Within a step: each piece's rows, for all of the step's pieces of their modalities."""
        self._hold(pieces)
        rows = [self._held[piece.key][piece.start : piece.stop] for piece in pieces]
        # The next chunk begins in the pieces that this one cuts short.
        for key in {p.key for p in pieces} - {p.key for p in pieces if p.stop < p.tokens}:
            del self._held[key]
        return rows

    def advance(self, pieces: Sequence[Piece], budget: float) -> bool:
        """Does about `budget` of the pieces' `work`, and says whether they are all ready.

        A piece above the budget is spread over calls, by blocks. Its progress, and pieces that
        are ready, are kept until a step takes them or a call names other pieces.
        """
        wanted = {piece.key for piece in pieces}
        self._advanced = {key: rows for key, rows in self._advanced.items() if key in wanted}
        if self._paused and self._paused[0] not in wanted:
            self._paused = None
        if not (missing := self.missing(pieces)):
            return True
        with self._ahead_of_step():
            if not self._paused:
                totals = itertools.accumulate(map(self.work, missing))
                whole = missing[: sum(total <= budget for total in totals)]
                if whole or not self.tower:
                    self._advanced |= self._encode(whole or missing[:1])
                    return not self.missing(pieces)
                blocks = self.tower.by_block(*self._patches(missing[:1]))
                costs = self.tower.block_work(missing[0].tokens)
                self._paused = missing[0].key, zip(costs, blocks, strict=True)
            self._advanced |= self._resume(budget)
        return not self.missing(pieces)

    def clear(self) -> None:
        self.store.clear()
        self._held, self._advanced, self._paused = {}, {}, None
        self.counters.store_bytes(0)

    @contextmanager
    def _ahead_of_step(self) -> Iterator[None]:
        before = self._encoded_tokens
        with self.step_stream():
            yield
        self.counters.encoded_ahead(self._encoded_tokens - before)

    def _hold(self, pieces: Sequence[Piece]) -> None:
        """Holds just these, of their modalities."""
        modalities = {piece.key.video for piece in pieces}
        held = {key: rows for key, rows in self._held.items() if key.video not in modalities}
        missed = []
        for key, piece in {piece.key: piece for piece in pieces}.items():
            if self._paused and self._paused[0] == key:
                self._advanced |= self._resume(float("inf"))
            if (rows := self._advanced.pop(key, self._held.get(key))) is not None:
                held[key] = rows
            elif (rows := self.store.get((self, key))) is not None:
                held[key] = rows
                self.counters.hits(1)
            else:
                missed.append(piece)
        self._held = held | self._encode(missed) if missed else held

    def _resume(self, budget: float) -> dict[PieceKey, torch.Tensor]:
        assert self._paused
        key, blocks = self._paused
        for cost, rows in blocks:
            if len(rows):
                self._paused = None
                return {key: self._keep(key, rows)}
            if (budget := budget - cost) < cost / 2:
                break
        return {}

    def _encode(self, pieces: Sequence[Piece]) -> dict[PieceKey, torch.Tensor]:
        given = self._patches(pieces)
        rows = self.tower(*given) if self.tower else self.stock_tower(*given, pieces[0].spec)
        each = zip(pieces, rows.split([piece.tokens for piece in pieces]), strict=True)
        # A view would keep the whole batch alive.
        return {piece.key: self._keep(piece.key, part.clone()) for piece, part in each}

    def _patches(self, pieces: Sequence[Piece]) -> tuple[torch.Tensor, Frames]:
        patch, _, temporal, *_ = spec = pieces[0].spec
        pixels = [piece.pixels.numpy()[piece.key.step * temporal :][:temporal] for piece in pieces]
        frames = tuple((part.shape[1] // patch, part.shape[2] // patch) for part in pixels)
        sizes = [height * width for height, width in frames]
        patches = torch.empty((sum(sizes), spec.width), dtype=self.dtype, device=self.device)
        _, sent = upload(pixels, self.device)
        for piece, part, out in zip(pieces, sent, patches.split(sizes), strict=True):
            patchify(part, out, piece.spec._replace(raster=False) if self.tower else piece.spec)
        self.counters.uploaded_bytes(sum(part.nbytes for part in pixels))
        return patches, frames

    def _keep(self, key: PieceKey, rows: torch.Tensor) -> torch.Tensor:
        self._encoded_tokens += len(rows)
        self.counters.encoded_tokens(len(rows))
        self.counters.encoded_again(int((self, key) in self.store.evicted))
        self.counters.evictions(self.store.put((self, key), rows, frame=key.video))
        self.counters.store_bytes(self.store.bytes)
        return rows


class DraftVisionRunner(VisionRunner):
    """A standalone draft model's, which has a tower of its own."""
