"""What two requests share, by the prefix cache's own rules for salts, adapters and media."""

from typing import Any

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
