"""Refuses the requests that would stop a scheduler, or lose a part, for every model."""

from collections.abc import Callable
from typing import Any

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt.refusals import counted, require_token_ids
from sglang_mm_resident._srt.requests import dropped
from sglang_mm_resident._srt.seams import Seam


def front_seams() -> list[Seam]:
    from sglang_mm_resident._srt.requests import overhead  # a scheduler imports no HTTP server

    target = "sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_one_request"
    ours = Seam(target, _validate, uses=("obj", "input_ids"))
    return [ours, *dropped.seams(), *overhead.seams()]


def _validate(
    original: Callable[..., None], manager: Any, obj: Any, input_ids: Any, **options: Any
) -> None:
    try:
        dropped.check(obj, manager)
        _check(obj, input_ids, manager.model_config)
    except Refusal as refusal:
        raise counted(refusal) from None
    original(manager, obj, input_ids, **options)


def _check(request: Any, input_ids: Any, config: Any) -> None:
    top = getattr(request, "top_logprobs_num", None) or 0
    if not 0 <= top <= config.vocab_size:
        raise Refusal("logprobs", f"top_logprobs_num must be 0 to {config.vocab_size}, not {top}.")
    if (rows := request.input_embeds) is not None:
        if not len(rows) or any(len(row) != config.hidden_size for row in rows):
            raise Refusal("embeds", f"input_embeds must be rows of {config.hidden_size} numbers.")
    elif request.contains_mm_input():
        return  # some families mark their media with ids outside the vocabulary
    elif input_ids is None or not len(input_ids):
        # A session's history may be the whole prompt. Its scheduler checks that there is one.
        if not (getattr(request, "session_params", None) or {}).get("id"):
            raise Refusal("empty", "The prompt is empty: give at least one token.")
    elif request.input_ids is not None:
        # A few models read more tokens than they can write.
        readable = getattr(config, "token_id_vocab_size", 0), config.hf_text_config.vocab_size
        require_token_ids(input_ids, max(config.vocab_size, *readable))
