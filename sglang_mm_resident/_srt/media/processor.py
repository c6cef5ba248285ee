"""SGLang's Qwen-VL processor, serving files from our library and leaving the rest to stock."""

import asyncio
import copy
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.multimodal.processors.qwen_vl import QwenVLImageProcessor
from sglang.srt.runtime_context import get_mm, get_serving

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.media import check, item, rules
from sglang_mm_resident._srt.refusals import counted, require_token_ids
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._vision.library import Library, Media, Unseen
from sglang_mm_resident._vision.options import layered
from sglang_mm_resident._vision.prompt import Composer, Layout

MAX_ITEMS = 4096
_CACHE_MB = 512


class ResidentProcessor(QwenVLImageProcessor):
    # Spares the event loop a tokenisation whose result is thrown away.
    generates_input_ids_from_raw_prompt = True
    model_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Other threads change the main tokenizer's padding. SGLang 1.0.1 keeps a copy for this.
        spare = getattr(self, "_image_prompt_tokenizer", None)
        self._own_tokenizer = copy.deepcopy(self._tokenizer) if spare is None else spare
        self._composer = Composer(self.hf_config, self._own_tokenizer)
        settings = {"image": self.image_config, "video": self.video_config}
        self._recipes = check.recipes(self._processor, settings, self.hf_config)
        megabytes = get_mm().mm_preprocess_cache_size_mb or _CACHE_MB
        budget = (megabytes << 20) // max(get_serving().tokenizer_worker_num, 1)
        self._library = Library(budget, self.io_executor)

    async def process_mm_data_async(
        self, image_data: Any, input_text: Any, request_obj: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(request_obj, "mm_hashes", None):
            # SGLang 0.5.23 would make them the identity, which any client could then forge.
            request_obj.mm_hashes = None
            status.log_once("mm_hashes are ignored: media is known by its bytes", logging.WARNING)
        given = {"image": _flat(image_data), "video": _flat(request_obj.video_data)}
        reason = rules.why_not_request(request_obj, given["image"], given["video"])
        if not reason and any(given[name] for name in given.keys() - self._recipes.keys()):
            reason = "processor"
        if reason:
            rules.REASONS.add(reason)
            return await super().process_mm_data_async(
                image_data, input_text, request_obj, *args, **kwargs
            )
        try:
            return describe(await self._lay_out(given, input_text, request_obj), self.hf_config)
        except Refusal as refusal:
            raise counted(refusal) from None

    async def _lay_out(self, given: dict[str, list[Any]], prompt: Any, request: Any) -> Layout:
        library, counts = self._library, (len(given["image"]), len(given["video"]))
        if sum(counts) > MAX_ITEMS:
            raise Refusal("limit", f"{sum(counts)} images and videos; the limit is {MAX_ITEMS}.")
        lookups = [
            library.in_thread(self._identify, modality, index, data, request)
            for modality, items in given.items()
            for index, data in enumerate(items)
        ]
        tokenizing = library.in_thread(self._token_ids, prompt, request, counts[0])
        ids, found = await asyncio.gather(tokenizing, asyncio.gather(*lookups))
        runs = self._composer.find_runs(ids, *counts)
        if (tokens := sum(media.tokens for media in found)) > self.model_config.context_len:
            raise Refusal(
                "limit",
                f"The request's media takes {tokens} tokens, more than the model's context length "
                f"({self.model_config.context_len} tokens).",
            )
        return self._composer.compose(ids, runs, await asyncio.gather(*map(library.load, found)))

    def _token_ids(self, prompt: Any, request: Any, images: int) -> list[int]:
        if not isinstance(prompt, str):
            ids = [] if prompt is None else list(prompt)
            require_token_ids(ids, self.model_config.vocab_size)
            return ids
        # As in stock, text may spell an image as <image>, or expanded to any length.
        native = self.mm_tokens.image_token
        legacy = prompt.count("<|image_pad|>") < images
        prompt = self.mm_tokens.image_token_regex.sub(
            lambda match: native if legacy or match[0] != "<image>" else match[0], prompt
        )
        special = getattr(request, "embedding_add_special_tokens", None)
        return self._own_tokenizer.encode(prompt, add_special_tokens=special is not False)

    def _identify(self, modality: str, index: int, data: Any, request: Any) -> Media | Unseen:
        recipe = self._recipes[modality]
        own = data.get if isinstance(data, dict) else lambda name: getattr(data, name, None)
        layers = getattr(request, "mm_processor_kwargs", None), own("preprocess_kwargs")
        options = layered(recipe.defaults, modality, *layers)
        hashes = getattr(request, "mm_content_hashes", None) if modality == "image" else None
        claimed = hashes[index] if hashes and index < len(hashes) else None
        name = f"{modality}_data[{index}]"
        return self._library.identify(name, rules.source_of(data), recipe, options, claimed)

    def finalize_cache_identities(self, output: Any) -> None:
        """SGLang 1.0.1 would add its processor's settings to each key. Ours hold them already."""
        if all(map(item.is_ours, output.mm_items)):
            output.causal_media_prefix = self.supports_causal_media_prefix
        else:
            super().finalize_cache_identities(output)

    def clear_preprocess_cache(self) -> None:
        super().clear_preprocess_cache()
        self._library.clear()

    def shutdown(self) -> None:
        super().shutdown()
        self._library.shared.close()


def describe(layout: Layout, config: Any) -> Any:
    """What SGLang sends to a scheduler."""
    items = []
    for media, spans in layout.placed:
        (steps, rows, columns), spec = media.shape, media.recipe.spec
        grid = torch.tensor([[steps, rows * spec.merge, columns * spec.merge]])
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
        im_start_id=config.vision_start_token_id,
        im_end_id=config.vision_end_token_id,
        im_token_id=config.image_token_id,
        video_token_id=config.video_token_id,
        mrope_positions=torch.from_numpy(layout.positions),
        mrope_position_delta=torch.tensor([[layout.delta]]),
    )


def _flat(data: Any) -> list[Any]:
    return [entry for entry in data or () if entry is not None]


def _choose(original: Callable[..., Any], hf_config: Any, model_config: Any = None) -> Any:
    stock = original(hf_config, model_config)
    if stock is not QwenVLImageProcessor or not model_config or rules.why_not_model(model_config):
        return stock
    return type("ResidentProcessor", (ResidentProcessor,), {"model_config": model_config})


def _count_other_models(
    original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any
) -> None:
    if not isinstance(manager.mm_processor, ResidentProcessor):
        rules.REASONS.add("model")
    original(manager, *args, **kwargs)


def seams() -> list[Seam]:
    return [
        Seam(
            "sglang.srt.managers.multimodal_processor.get_mm_processor_cls",
            _choose,
            uses=("hf_config", "model_config"),
        ),
        # Called once for each request that has media.
        Seam(
            "sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_mm_limits",
            _count_other_models,
        ),
    ]
