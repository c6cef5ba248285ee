"""The parts of a prompt that a replica may already hold: embeddings, and stretches of its keys."""

from array import array
from collections.abc import Hashable, Iterable
from typing import NamedTuple

_TEXT_BLOCK = 256  # tokens


class Media(NamedTuple):
    start: int
    stop: int
    identity: bytes


class Part(NamedTuple):
    key: int  # a collision can only cost a request its best replica
    work: int  # in prompt tokens. Encoding a token counts as much as prefilling it.
    is_embedding: bool = False


def parts_of(tenant: Hashable, ids: array, media: Iterable[Media], prefixes: bool) -> list[Part]:
    """An embedding serves wherever its file stands; keys serve only after the same beginning."""
    parts, prefix, done = [], hash(tenant), 0

    def extend(stop: int, content: Hashable) -> None:
        nonlocal prefix, done
        if prefixes:
            prefix = hash((prefix, content))
            parts.append(Part(prefix, stop - done))
        done = stop

    def add_text(stop: int) -> None:
        for end in range(done + _TEXT_BLOCK, stop + 1, _TEXT_BLOCK):
            extend(end, ids[done:end].tobytes())

    for start, stop, identity in sorted(media):
        add_text(start)
        parts.append(Part(hash((tenant, None, identity)), stop - start, is_embedding=True))
        extend(stop, (ids[done:start].tobytes(), identity))
    add_text(len(ids))
    return parts
