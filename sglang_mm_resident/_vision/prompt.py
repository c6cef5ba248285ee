"""Puts media into a prompt: the tokens that stand for it, and every token's MRoPE position."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._families import FAMILIES

if TYPE_CHECKING:
    from sglang_mm_resident._vision.library import Media

Shape = tuple[int, int, int]  # in tokens: steps of time, rows and columns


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
    placed: "list[tuple[Media, list[tuple[int, int]]]]"


class Composer:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        family = FAMILIES[config.model_type]
        self._tokens = tokens = family.tokens(config)
        self._tokenizer = tokenizer
        self._caption = family.clips.caption if family.clips else None
        self._pace = family.clips.pace(config) if family.clips and family.clips.pace else None
        # What a composed prompt holds for each modality.
        self._pads = {
            "image": tokens.image,
            "video": tokens.image if tokens.clip_ends else tokens.video,
        }
        # Each modality's bare placeholder, as text.
        self.spelling = {name: tokenizer.decode([getattr(tokens, name)]) for name in self._pads}
        # What a scheduler needs to find media in a composed prompt, by SGLang's names.
        self.token_ids = {
            "im_start_id": tokens.start,
            "im_end_id": tokens.end,
            "im_token_id": self._pads["image"],
            "video_token_id": self._pads["video"],
        }

    def find_runs(self, ids: list[int], images: int, videos: int) -> list[Run]:
        """Refuses a prompt that cannot hold this media, before any is decoded."""
        if ids and ids[-1] == self._tokens.start:
            opening = self._tokenizer.decode(ids[-1:])
            raise Refusal("placeholders", f"The prompt ends in {opening}, with no media.")
        tokens, runs = np.array([-1, *ids, -1], np.int64), []  # so that every run has two edges
        image, video = tokens == self._tokens.image, tokens == self._tokens.video
        if (ends := self._tokens.clip_ends) and ends[0] in ids:
            inside = np.cumsum(tokens == ends[0]) > np.cumsum(tokens == ends[1])
            image, video = image & ~inside, video | image & inside
        for modality, mask, count in (("image", image, images), ("video", video, videos)):
            edges = np.flatnonzero(mask[1:] != mask[:-1])
            found = len(edges) // 2
            # An expanded clip with captions has a run for each step.
            if found != count and not (modality == "video" and self._caption and found > count > 0):
                raise self._miscounted(modality, count, found)
            runs += [Run(modality, *pair) for pair in edges.reshape(-1, 2).tolist()]
        return sorted(runs, key=lambda run: run.start)

    def compose(self, ids: list[int], runs: list[Run], media: "Sequence[Media]") -> Layout:
        clips = [item for item in media if item.recipe.modality == "video"]
        ids, runs = self._with_captions(ids, runs, clips)
        blocks = {modality: self._blocks(media, modality) for modality in self._pads}
        if (found := sum(run.modality == "video" for run in runs)) != len(blocks["video"]):
            raise self._miscounted("video", len(clips), found)

        out: list[int] = []
        placed: list[tuple[Media, list[tuple[int, int]]]] = []
        tables, done, position = [], 0, 0
        for run in runs:
            item, first, shape = blocks[run.modality].popleft()
            count, text = shape[0] * shape[1] * shape[2], ids[done : run.start]
            if run.stop - run.start not in (1, count):
                raise Refusal(
                    "placeholders",
                    f"The prompt has {run.stop - run.start} {self.spelling[run.modality]} tokens "
                    f"at index {run.start}, but that {run.modality} takes 1 or {count}.",
                )
            if first:
                placed.append((item, []))
            elif placed[-1][0] is not item:
                raise Refusal("placeholders", "The prompt has other media inside a video.")
            out += text
            placed[-1][1].append((len(out), len(out) + count - 1))
            out += [self._pads[run.modality]] * count
            grid = self._grid(item, shape) + (position + len(text))
            tables += [_text(position, len(text)), grid]
            # Text resumes one past the highest position on any axis, as in training.
            done, position = run.stop, int(grid[:, -1].max()) + 1
        out += ids[done:]
        tables.append(_text(position, len(ids) - done))
        delta = position + len(ids) - done - len(out)
        return Layout(out, np.concatenate(tables, 1), delta, placed)

    def _blocks(
        self, media: "Sequence[Media]", modality: str
    ) -> "deque[tuple[Media, bool, Shape]]":
        """For each run of the final prompt: its media, whether it is the first, and its shape."""
        blocks: deque[tuple[Media, bool, Shape]] = deque()
        for item in media:
            if item.recipe.modality == modality:
                steps, rows, columns = item.shape
                if self._caption:
                    blocks += [(item, step == 0, (1, rows, columns)) for step in range(steps)]
                else:
                    blocks.append((item, True, item.shape))
        return blocks

    def _grid(self, item: "Media", shape: Shape) -> np.ndarray:
        grid = np.indices(shape, np.int64).reshape(3, -1)
        if self._pace and (timing := item.timing):
            rate = len(timing.indices) / timing.total * timing.fps
            # In fp32 and in this order, as in training: the product is rounded down.
            seconds = np.float32(item.recipe.spec.temporal / rate)
            grid[0] = grid[0].astype(np.float32) * seconds * np.float32(self._pace)
        return grid

    def _with_captions(
        self, ids: list[int], runs: list[Run], clips: "Sequence[Media]"
    ) -> tuple[list[int], list[Run]]:
        """Replace each clip's one placeholder by a time and a placeholder for each step."""
        tokens, videos = self._tokens, [run for run in runs if run.modality == "video"]
        bare = all(ids[run.start : run.stop] == [tokens.video] for run in videos)
        if not self._caption or not clips or not bare or len(videos) != len(clips):
            return ids, runs
        out: list[int] = []
        moved, done, waiting = [], 0, iter(clips)
        for modality, start, stop in runs:
            if modality == "image":
                first = len(out) + start - done
                moved.append(Run(modality, first, first + stop - start))
                continue
            # Each step brings its own start and end, which replace the clip's.
            if ids[max(start - 1, 0) : stop + 1] == [tokens.start, tokens.video, tokens.end]:
                start, stop = start - 1, stop + 1
            out += ids[done:start]
            clip, done = next(waiting), stop
            assert clip.timing is not None
            times = [index / clip.timing.fps for index in clip.timing.indices]
            for first in range(0, len(times), temporal := clip.recipe.spec.temporal):
                text = self._caption(clip.recipe.processor, times[first : first + temporal])
                step = self._tokenizer.encode(text, add_special_tokens=False)
                at = len(out) + step.index(self._pads["video"])
                moved.append(Run(modality, at, at + 1))
                out += step
        return out + ids[done:], moved

    def _miscounted(self, modality: str, count: int, found: int) -> Refusal:
        return Refusal(
            "placeholders",
            f"The request has {count} {modality}(s), but its prompt has {found} {modality} "
            f"placeholder(s). Each {modality} needs one {self.spelling[modality]}, and no text "
            "may hold one.",
        )


def _text(position: int, length: int) -> np.ndarray:
    return np.arange(position, position + length)[None].repeat(3, 0)
