"""Refuses the requests that SGLang would answer without a part of them."""

from collections.abc import Callable
from typing import Any

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._srt.refusals import counted
from sglang_mm_resident._srt.seams import Seam

_EMBEDDINGS = ("input_embeds", "positional_embed_overrides", "embed_overrides")


def check(request: Any, manager: Any) -> None:
    name = manager.model_config.hf_config.model_type
    if manager.mm_processor is None and request.contains_mm_input():
        raise Refusal("modality", "This server takes only text, and no images, video or audio.")
    own_code = name in FAMILIES and manager.server_args.model_impl != "transformers"
    for field in _EMBEDDINGS if own_code else ():
        # Its model embeds the token ids whatever it is given, or stops the scheduler.
        if getattr(request, field, None) is not None:
            raise Refusal("embeds", f"SGLang's {name} cannot use {field}. Send text or input_ids.")


def _one_prompt(original: Callable[..., None], request: Any) -> None:
    if request.input_embeds is not None and (request.text, request.input_ids) != (None, None):
        raise counted(Refusal("embeds", "Give input_embeds alone, without text or input_ids."))
    original(request)


def _keep_media(
    original: Callable[..., Any], chat: Any, request: Any, *args: Any, **more: Any
) -> Any:
    result = original(chat, request, *args, **more)
    contents = (message.content for message in request.messages)
    kinds = {getattr(p, "type", "") for parts in contents if isinstance(parts, list) for p in parts}
    ours = chat.tokenizer_manager.model_config.hf_config.model_type in FAMILIES
    for kind in ("image", "video", "audio") if ours else ():
        if f"{kind}_url" in kinds and not getattr(result, f"{kind}_data"):
            by_ids = getattr(request, "input_ids", None) is not None
            cause = "A chat with input_ids" if by_ids else "This server's chat template"
            raise counted(Refusal("modality", f"{cause} takes no {kind}_url."))
    return result


def seams() -> list[Seam]:
    chat = "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat"
    return [
        Seam("sglang.srt.managers.io_struct.GenerateReqInput._validate_inputs", _one_prompt),
        Seam(f"{chat}._process_messages", _keep_media, uses=("request",)),
    ]
