"""Bad requests, refused in the front process before a scheduler sees them."""

from collections.abc import Sequence

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import status

_REFUSED = status.Labelled("requests.refused", "Requests refused as bad input")


def counted(refusal: Refusal) -> ValueError:
    """Call it once a request, where the error leaves our code."""
    _REFUSED.add(refusal.kind)
    return ValueError(str(refusal))


def require_token_ids(ids: Sequence[int], vocabulary: int) -> None:
    if set(map(type, ids)) <= {int} and (not ids or 0 <= min(ids) <= max(ids) < vocabulary):
        return
    for index, token in enumerate(ids):
        if not hasattr(token, "__index__") or not 0 <= token < vocabulary:
            raise Refusal(
                "token_id",
                f"input_ids[{index}] is {token!r:.40}, but token ids are integers from 0 to "
                f"{vocabulary - 1}.",
            )
