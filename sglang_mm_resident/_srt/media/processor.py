"""Wraps the processor that SGLang chose: files come from our library, and the rest is stock's."""

import copy
import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import fastapi
import numpy as np
from sglang.srt.runtime_context import get_mm, get_serving

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.media import check, item, rules, sources
from sglang_mm_resident._srt.media.intake import Intake
from sglang_mm_resident._srt.media.sources import Source
from sglang_mm_resident._srt.media.transport import Outgoing
from sglang_mm_resident._srt.refusals import counted, require_token_ids
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._vision.library import Media
from sglang_mm_resident._vision.prompt import Composer, Layout

MAX_ITEMS = 4096
_CACHE_MB = 512
_THREADS = 32
_CHAT_ROUTES = ("/chat/completions", "/invocations")


class ResidentProcessor:
    # Spares the event loop a tokenisation whose result is thrown away.
    generates_input_ids_from_raw_prompt = True

    def __init__(self, stock: Any, model_config: Any) -> None:
        self._stock, self._vocabulary = stock, model_config.vocab_size
        # Other threads change the main tokenizer's padding. SGLang 1.0.1 may keep a copy for this.
        spare = getattr(stock, "_image_prompt_tokenizer", None)
        self._own_tokenizer = copy.deepcopy(stock._tokenizer) if spare is None else spare
        self._composer = Composer(stock.hf_config, self._own_tokenizer)
        settings, mm = {"image": stock.image_config, "video": stock.video_config}, get_mm()
        cache_bytes = (mm.mm_preprocess_cache_size_mb or _CACHE_MB) << 20
        self._intake = Intake(
            check.recipes(stock._processor, settings, stock.hf_config),
            max_tokens=model_config.context_len,
            cache_bytes=cache_bytes // max(get_serving().tokenizer_worker_num, 1),
            threads=mm.mm_io_worker_num or _THREADS,
            trusts_hashes=rules.trusts_hashes(),
        )
        self.modalities = self._intake.recipes.keys()
        # The HTTP request behind each request id, which SGLang does not show to a processor.
        self.clients: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    async def process_mm_data_async(
        self, image_data: Any, input_text: Any, request_obj: Any, **kwargs: Any
    ) -> Any:
        if getattr(request_obj, "mm_hashes", None):
            # SGLang 0.5.23 would make them the identity, which any client could then forge.
            request_obj.mm_hashes = None
            status.log_once("mm_hashes are ignored: media is known by its bytes", logging.WARNING)
        client = self.clients.get(getattr(request_obj, "rid", ""))
        chat = client and client.scope["path"].endswith(_CHAT_ROUTES) and await client.json()
        try:
            _require_few(len(image_data or ()) + len(getattr(request_obj, "video_data", ()) or ()))
            given = sources.of_request(image_data, request_obj, chat)
            _require_few(sum(len(source.files) for source in given))
            rules.require_taken(request_obj, given, self._stock)
            if not (reason := rules.why_not_request(request_obj, given, self.modalities)):
                return await self._serve(given, input_text, request_obj, client)
        except Refusal as refusal:
            raise counted(refusal) from None
        rules.REASONS.add(reason)
        return await self._stock.process_mm_data_async(
            image_data=image_data, input_text=input_text, request_obj=request_obj, **kwargs
        )

    async def _serve(self, given: list[Source], text: Any, request: Any, client: Any) -> Any:
        images = sum(source.modality == "image" for source in given)
        tokenize = functools.partial(self._token_ids, text, request, images)
        length = 0 if text is None else len(text)
        prompt = _Prompt(self._composer, tokenize, length, images, len(given) - images)
        return await self._intake.load(given, request, prompt, functools.partial(_watch, client))

    def _token_ids(self, prompt: Any, request: Any, images: int) -> list[int]:
        if not isinstance(prompt, str):
            ids = [] if prompt is None else list(prompt)
            require_token_ids(ids, self._vocabulary)
            return ids
        # As in stock, text may give an image expanded to any length, or by an older spelling.
        tokens, bare = self._stock.mm_tokens, self._composer.spelling["image"]
        older = prompt.count(bare) < images
        prompt = tokens.image_token_regex.sub(
            lambda match: tokens.image_token if older or bare in match[0] else match[0], prompt
        )
        special = getattr(request, "embedding_add_special_tokens", None)
        return self._own_tokenizer.encode(prompt, add_special_tokens=special is not False)

    def finalize_cache_identities(self, output: Any) -> None:
        """SGLang 1.0.1 would add its processor's settings to each key. Ours hold them already."""
        if all(map(item.is_ours, output.mm_items)):
            output.causal_media_prefix = self._stock.supports_causal_media_prefix
        else:
            self._stock.finalize_cache_identities(output)

    def clear_preprocess_cache(self) -> None:
        self._stock.clear_preprocess_cache()
        self._intake.library.clear()

    def shutdown(self) -> None:
        self._stock.shutdown()
        self._intake.close()


@dataclass
class _Prompt:
    composer: Composer
    tokenize: Callable[[], list[int]]
    length: int
    images: int
    videos: int

    def read(self) -> None:
        self._ids = self.tokenize()
        self._runs = self.composer.find_runs(self._ids, self.images, self.videos)

    def lay_out(self, media: list[Media]) -> Any:
        layout = self.composer.compose(self._ids, self._runs, media)
        return describe(layout, self.composer.token_ids)


def _require_few(count: int) -> None:
    if count > MAX_ITEMS:
        raise Refusal("limit", f"{count} images, videos and frames; the limit is {MAX_ITEMS}.")


async def _watch(client: Any) -> None:
    if client and await client.is_disconnected():
        raise Refusal("disconnected", "The client left while its media was loading.")


def describe(layout: Layout, token_ids: Mapping[str, int]) -> Any:
    """What SGLang sends to a scheduler."""
    items = []
    for media, spans in layout.placed:
        (steps, rows, columns), spec = media.shape, media.recipe.spec
        grid = Outgoing.of(np.array([[steps, rows * spec.merge, columns * spec.merge]]))
        modality = media.recipe.modality
        entry = compat.MultimodalDataItem(
            modality=compat.Modality[modality.upper()],
            feature=media.pixels,
            offsets=spans,
            model_specific_data={f"{modality}_grid_thw": grid, **item.mark(spec)},
        )
        entry.set_identity(media.key)
        items.append(entry)
    output = compat.MultimodalProcessorOutput
    return output(
        mm_items=items,
        input_ids=layout.ids,
        padded_input_ids=output.build_padded_input_ids(layout.ids, items),
        mrope_positions=Outgoing.of(layout.positions),
        mrope_position_delta=Outgoing.of(np.array([[layout.delta]])),
        **token_ids,
    )


def _wrap(original: Callable[..., Any], *args: Any, model_config: Any = None, **kwargs: Any) -> Any:
    stock = original(*args, model_config=model_config, **kwargs)
    if not model_config or rules.why_not_model(model_config):
        return stock
    return ResidentProcessor(stock, model_config)


def _note_client(
    original: Callable[..., None], manager: Any, obj: Any, request: Any = None, **kwargs: Any
) -> None:
    original(manager, obj, request, **kwargs)
    ours = isinstance(manager.mm_processor, ResidentProcessor)
    waiting = isinstance(request, fastapi.Request) and not getattr(obj, "background", False)
    if ours and waiting and obj.contains_mm_input():
        for rid in obj.rid if isinstance(obj.rid, list) else [obj.rid]:
            manager.mm_processor.clients[rid] = request


def _count_other_models(
    original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any
) -> None:
    if not isinstance(manager.mm_processor, ResidentProcessor):
        rules.REASONS.add("model")
    original(manager, *args, **kwargs)


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    manager = f"{managers}.tokenizer_manager.TokenizerManager"
    return [
        Seam(f"{managers}.multimodal_processor.get_mm_processor", _wrap, uses=("model_config",)),
        Seam(f"{manager}._init_req_state", _note_client, uses=("obj", "request")),
        # Called once for each request that has media.
        Seam(f"{manager}._validate_mm_limits", _count_other_models),
    ]
