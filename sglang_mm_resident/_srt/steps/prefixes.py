"""What two requests share, by the prefix cache's own rules for salts, adapters and media."""

from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.mem_cache.radix_cache import RadixKey


def can_share(req: Any) -> bool:
    """Whether its tokens alone decide its keys, and the prefix cache holds those."""
    return (
        req.session is None
        and req.input_embeds is None
        and req.positional_embed_overrides is None
        and req.bidir_prefix_len < 0
        and not req.skip_radix_cache_insert
    )


def key_of(req: Any, limit: int | None = None) -> RadixKey:
    return RadixKey.from_req(req, req.origin_input_ids, limit=limit)


def common_length(one: RadixKey, other: RadixKey, page_size: int = 1) -> int:
    if (one.extra_key, one.cache_salt) != (other.extra_key, other.cache_salt):
        return 0
    return one.match(other, page_size)


class CachedPrefix:
    """The part of a prompt that the prefix cache holds."""

    def __init__(self, req: Any) -> None:
        self.held = req.kv.cache_protected_len
        self.key = key_of(req, self.held if can_share(req) else 0)
        tokens = self.key.raw_token_ids().tobytes()
        self.rank = (self.key.extra_key or "", self.key.cache_salt or "", tokens)

    def common(self, other: "CachedPrefix") -> int:
        return common_length(self.key, other.key)


_PREFIXES: WeakKeyDictionary[Any, CachedPrefix] = WeakKeyDictionary()


def cached_prefix(req: Any) -> CachedPrefix:
    """The same object for as long as the cache holds the same part."""
    prefix = _PREFIXES.get(req)
    if prefix is None or prefix.held != req.kv.cache_protected_len:
        prefix = _PREFIXES[req] = CachedPrefix(req)
    return prefix
