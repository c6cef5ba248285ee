"""Puts media into a prompt: the tokens that stand for it, and every token's MRoPE position."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision.library import Media


class Run(NamedTuple):
    """Consecutive placeholders."""

    modality: str
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    ids: list[int]
    positions: np.ndarray  # (3, tokens)
    delta: int
    # In the prompt's order, each with the first and last token of its spans.
    placed: list[tuple[Media, list[tuple[int, int]]]]


class Composer:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._pads = {"image": config.image_token_id, "video": config.video_token_id}
        self._start, self._end = config.vision_start_token_id, config.vision_end_token_id
        self._tokenizer = tokenizer
        # Each modality's bare placeholder, as text.
        self.spelling = {name: tokenizer.decode([pad]) for name, pad in self._pads.items()}
        # What a scheduler needs to find media in a composed prompt, by SGLang's names.
        self.token_ids = {
            "im_start_id": self._start,
            "im_end_id": self._end,
            "im_token_id": self._pads["image"],
            "video_token_id": self._pads["video"],
        }
        # Only Qwen2.5-VL spaces a clip's steps by their real time.
        timed = config.model_type == "qwen2_5_vl"
        self._tokens_per_second = config.vision_config.tokens_per_second if timed else None

    def find_runs(self, ids: list[int], images: int, videos: int) -> list[Run]:
        """Refuses a prompt that cannot hold this media, before any is decoded."""
        if ids and ids[-1] == self._start:
            raise Refusal("placeholders", "The prompt ends in <|vision_start|>, with no media.")
        tokens, runs = np.array(ids, np.int64), []
        for modality, count in (("image", images), ("video", videos)):
            edges = np.flatnonzero(np.diff(tokens == self._pads[modality], prepend=0, append=0))
            found = len(edges) // 2
            # An expanded Qwen3-VL clip has a run for each step.
            if found != count and not (modality == "video" and found > count > 0):
                raise _miscounted(modality, count, found)
            runs += [Run(modality, *pair) for pair in edges.reshape(-1, 2).tolist()]
        return sorted(runs, key=lambda run: run.start)

    def compose(self, ids: list[int], runs: list[Run], media: Sequence[Media]) -> Layout:
        waiting = {
            modality: deque(item for item in media if item.recipe.modality == modality)
            for modality in self._pads
        }
        clips = waiting["video"]
        ids, runs = self._with_timestamps(ids, runs, clips)
        # Each block is one run of the final prompt.
        blocks = {name: deque(_blocks(items)) for name, items in waiting.items()}
        if (found := sum(run.modality == "video" for run in runs)) != len(blocks["video"]):
            raise _miscounted("video", len(clips), found)

        out: list[int] = []
        placed: list[tuple[Media, list[tuple[int, int]]]] = []
        tables, done, position = [], 0, 0
        for run in runs:
            item, first, shape = blocks[run.modality].popleft()
            count, text = shape[0] * shape[1] * shape[2], ids[done : run.start]
            if run.stop - run.start not in (1, count):
                raise Refusal(
                    "placeholders",
                    f"The prompt has {run.stop - run.start} <|{run.modality}_pad|> tokens at index "
                    f"{run.start}, but that {run.modality} takes 1 or {count}.",
                )
            if first:
                placed.append((item, []))
            elif placed[-1][0] is not item:
                raise Refusal("placeholders", "The prompt has other media inside a video.")
            out += text
            placed[-1][1].append((len(out), len(out) + count - 1))
            out += [self._pads[run.modality]] * count
            tables += [_text(position, len(text)), self._grid(item, shape) + position + len(text)]
            # As in Transformers, text resumes after the height and width, whatever the time.
            done, position = run.stop, position + len(text) + max(shape[1:])
        out += ids[done:]
        tables.append(_text(position, len(ids) - done))
        delta = position + len(ids) - done - len(out)
        return Layout(out, np.concatenate(tables, 1), delta, placed)

    def _grid(self, item: Media, shape: tuple[int, int, int]) -> np.ndarray:
        grid = np.indices(shape, np.int64).reshape(3, -1)
        if self._tokens_per_second and (timing := item.timing):
            rate = len(timing.indices) / timing.total * timing.fps
            # In fp32, as Transformers has it: the product is rounded down.
            seconds = np.float32(item.recipe.spec.temporal / rate)
            grid[0] = grid[0].astype(np.float32) * (np.float32(self._tokens_per_second) * seconds)
        return grid

    def _with_timestamps(
        self, ids: list[int], runs: list[Run], clips: Sequence[Media]
    ) -> tuple[list[int], list[Run]]:
        """Replace each Qwen3-VL clip's one placeholder by a time and a placeholder a step."""
        bare = [run for run in runs if run.modality == "video"]
        if not clips or not clips[0].recipe.timestamped or len(bare) != len(clips):
            return ids, runs
        if any(run.stop - run.start > 1 for run in bare):
            return ids, runs
        out, done = [], 0
        for run, clip in zip(bare, clips, strict=True):
            assert clip.timing is not None
            out += ids[done : run.start]
            times = [index / clip.timing.fps for index in clip.timing.indices]
            step = clip.recipe.spec.temporal
            for first in range(0, len(times), step):
                middle = (times[first] + times[first : first + step][-1]) / 2
                out += self._tokenizer.encode(f"<{middle:.1f} seconds>", add_special_tokens=False)
                out += [self._start, self._pads["video"], self._end]
            done = run.stop
        out += ids[done:]
        return out, self.find_runs(out, len(runs) - len(bare), len(clips))


def _blocks(items: Sequence[Media]) -> list[tuple[Media, bool, tuple[int, int, int]]]:
    """For each run: its media, whether it is that media's first, and its shape in tokens."""
    blocks = []
    for item in items:
        steps, rows, columns = item.shape
        if item.recipe.timestamped:
            blocks += [(item, step == 0, (1, rows, columns)) for step in range(steps)]
        else:
            blocks.append((item, True, item.shape))
    return blocks


def _text(position: int, length: int) -> np.ndarray:
    return np.broadcast_to(np.arange(position, position + length), (3, length))


def _miscounted(modality: str, count: int, found: int) -> Refusal:
    return Refusal(
        "placeholders",
        f"The request has {count} {modality}(s), but its prompt has {found} {modality} "
        f"placeholder(s). Each {modality} needs one <|{modality}_pad|>, and no text may hold one.",
    )
