"""Which position axis turns each rotary pair: 0 is time, 1 height and 2 width."""

import functools


@functools.cache
def axis_of_each_pair(
    sections: tuple[int, ...], interleaved: bool, layout: str | None
) -> tuple[int, ...]:
    if layout == "glm":
        return _take_turns(sections)
    if layout == "ernie":
        height, width, time = sections
        if height != width or interleaved:
            raise ValueError(
                "layout 'ernie' is not interleaved and needs equal height and width sections, "
                f"got sections {list(sections)} and interleaved={interleaved}"
            )
        return (1, 2) * height + (0,) * time
    if interleaved:
        return tuple(
            pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))
        )
    return (0,) * sections[0] + (1,) * sections[1] + (2,) * sections[2]


def _take_turns(sections: tuple[int, ...]) -> tuple[int, ...]:
    """The axes alternate, and one that has had its share passes its turn to the next."""
    axes: list[int] = []
    for pair in range(sum(sections)):
        in_line = ((pair + step) % 3 for step in range(3))
        axes.append(next(axis for axis in in_line if axes.count(axis) < sections[axis]))
    return tuple(axes)
