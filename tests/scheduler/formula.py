"""MRoPE positions as the Qwen2-VL paper defines them, in plain Python and with no delta."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    frames: int
    height: int
    width: int


def prompt_positions(parts):
    """One (time, height, width) per token. A part is a Grid, or a number of text tokens."""
    positions, start = [], 0
    for part in parts:
        if isinstance(part, Grid):
            positions += [
                (start + t, start + h, start + w)
                for t in range(part.frames)
                for h in range(part.height)
                for w in range(part.width)
            ]
            start += max(part.frames, part.height, part.width)
        else:
            positions += [(start + i,) * 3 for i in range(part)]
            start += part
    return positions


def position(parts, index):
    """Whatever follows the prompt is text."""
    return prompt_positions([*parts, index + 1])[index]
