"""Transformers' own model, as the judge of what a server generated."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torchvision.transforms.v2 import functional as vision
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from .prompts import Prompt
from .shapes import ARCHITECTURES
from .spelling import QWEN

FP32_TOLERANCE = 2e-3
# In half precision, each token may stray this many times as far as Transformers' own worst.
_ROUNDING_MARGIN = 3
# That worst is taken over the likeliest tokens of each step. Unlikely ones stray further.
_BOTH_MEDIA = {"pixel_values", "pixel_values_videos"}
_LIKELY_TOKENS = 8

History = Sequence[dict[str, Any] | Sequence[int]]


@dataclass(frozen=True)
class Verdict:
    same_tokens: bool
    logprob_error: float  # of the worst token
    rounding_error: float | None = None  # Transformers' own, in the server's half precision

    @property
    def tolerance(self) -> float:
        return max(FP32_TOLERANCE, _ROUNDING_MARGIN * (self.rounding_error or 0))

    @property
    def right(self) -> bool:
        """Half precision may break a near tie the other way; the error counts how near it was."""
        exact = self.rounding_error is None
        return self.logprob_error <= self.tolerance and (self.same_tokens or not exact)


class Judge:
    """Computes in fp32. Given a server's half-precision `dtype`, it rounds the weights to that."""

    def __init__(self, model: str | Path, dtype: str = "float32") -> None:
        transformers.logging.disable_progress_bar()
        self._sees = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
        auto = (
            transformers.AutoModelForImageTextToText
            if self._sees
            else transformers.AutoModelForCausalLM
        )
        self.model = auto.from_pretrained(model, dtype=dtype).float().eval()
        self._rounding = None if dtype == "float32" else auto.from_pretrained(model, dtype=dtype)
        # PaddleOCR-VL's authors resample its position table so. Transformers aligns the corners.
        for loaded in filter(None, (self.model, self._rounding)):
            if loaded.config.model_type == "paddleocr_vl":
                loaded.model.visual.vision_model.embeddings.interpolation_align_corners = False
        self.processor = transformers.AutoProcessor.from_pretrained(model)

    def text(self, prompt: Prompt) -> str:
        """The prompt's raw form, with its placeholders as this family spells them."""
        own = ARCHITECTURES[self.model.config.model_type].spelling if self._sees else QWEN
        return prompt.text().replace(QWEN.image, own.image).replace(QWEN.video, own.video)

    def encode(
        self, prompt: Prompt, *, chat: bool = False, frame_floor: int = 128, **options: Any
    ) -> dict[str, Any]:
        """Takes every frame of a clip. Qwen's loader enlarges one to `frame_floor` tokens."""
        text = self.text(prompt)
        if chat:
            text = self.processor.apply_chat_template(
                prompt.messages(), tokenize=False, add_generation_prompt=True
            )
        if isinstance(self.processor, transformers.Qwen3VLProcessor):
            # As its authors released it. Later Transformers leave this pair around the steps' own.
            text = text.replace(QWEN.video, QWEN.ids["video"])
        media: dict[str, Any] = {}
        if prompt.images:
            media["images"] = [image.pixels() for image in prompt.images]
        if prompt.videos:
            media["videos"] = [
                self._frames(v.pixels(), frame_floor, options) for v in prompt.videos
            ]
            media["do_sample_frames"] = False
            media["video_metadata"] = [
                {"fps": v.fps, "total_num_frames": v.frames, "frames_indices": [*range(v.frames)]}
                for v in prompt.videos
            ]
        return dict(self.processor(text=[text], **media, **options, return_tensors="pt"))

    def _frames(self, stills: Sequence[Any], floor: int, options: dict[str, Any]) -> Any:
        """A short clip, resized once to what Qwen's loader and then the processor would give."""
        if not self.model.config.model_type.startswith("qwen"):
            return stills
        video = self.processor.video_processor
        side = video.patch_size * video.merge_size
        frames = torch.stack([vision.pil_to_tensor(still) for still in stills])
        loaded = smart_resize(*frames.shape[2:], side, floor * side**2, 768 * side**2)
        blank = frames.new_zeros(len(frames), 3, *loaded)
        edges = {"size": options["size"]} if "size" in options else {}
        _, *patches = video([blank], do_sample_frames=False, **edges)["video_grid_thw"][0]
        size = [int(count) * video.patch_size for count in patches]
        return vision.resize(frames, size, vision.InterpolationMode.BICUBIC, antialias=True)

    def positions(self, inputs: dict[str, Any]) -> torch.Tensor:
        """(3, tokens), by the rule of Qwen's training code, which every family here follows.

        Transformers 5.3 and later overlook a clip's time when they place what follows it.
        """
        config = self.model.config.vision_config
        grids = {1: [*inputs.get("image_grid_thw", ())], 2: [*inputs.get("video_grid_thw", ())]}
        seconds = [*inputs.get("second_per_grid_ts", ())]
        found: list[tuple[int, ...]] = []
        start = steps_done = 0
        for kind, run in itertools.groupby(inputs["mm_token_type_ids"][0].tolist()):
            length = len([*run])
            if not kind:
                block = [(index, index, index) for index in range(length)]
            else:
                steps, *patches = grids[kind][0].tolist()
                rows, columns = (count // config.spatial_merge_size for count in patches)
                times = torch.arange(length // (rows * columns))  # a run may be one step of a clip
                if kind == 2 and seconds:
                    times = (times * seconds.pop(0).float() * config.tokens_per_second).long()
                block = [*itertools.product(times.tolist(), range(rows), range(columns))]
                if not (steps_done := (steps_done + len(times)) % steps):
                    del grids[kind][0]
            found += [tuple(start + value for value in place) for place in block]
            start += 1 + max(map(max, block))
        return torch.tensor(found).T

    @torch.inference_mode()
    def logprobs(self, history: History, model: Any = None) -> torch.Tensor:
        """The distribution over each token of the last item, given everything before it.

        Items are encoded prompts or generated tokens. They run as one sequence with no cache, so
        each position comes from the tokens, not from a delta.
        """
        model = model or self.model
        items = [i if isinstance(i, dict) else self._as_inputs(i) for i in history]
        inputs = {
            name: torch.cat(
                [torch.as_tensor(item[name]) for item in items if name in item],
                dim=1 if name.endswith("_ids") else 0,
            )
            for name in {name for item in items for name in item} - {"attention_mask"}
        }
        count = items[-1]["input_ids"].shape[1]
        if self._sees:
            inputs["position_ids"] = self.positions(inputs)[:, None]
            if model.config.model_type.startswith("glm") and inputs.keys() >= _BOTH_MEDIA:
                _turn_steps_into_images(inputs)
        logits = model(**inputs, use_cache=False, logits_to_keep=count + 1).logits
        return logits[0, :-1].float().log_softmax(-1)

    def verdict(
        self, history: History, tokens: Sequence[int], logprobs: Sequence[float] | None
    ) -> Verdict:
        """Judge a greedy continuation by each token's gap to the best, and by its log-prob."""
        expected = self.logprobs([*history, tokens])
        chosen = expected[range(len(tokens)), list(tokens)]
        errors = expected.amax(-1) - chosen
        if logprobs is not None:
            errors = errors.maximum((chosen - torch.tensor(logprobs)).abs())
        rounding_error = None
        if self._rounding is not None:
            strays = self.logprobs([*history, tokens], self._rounding) - expected
            likely = expected.topk(_LIKELY_TOKENS).indices
            rounding_error = strays.gather(1, likely).abs().max().item()
        same = expected.argmax(-1).tolist() == list(tokens)
        return Verdict(same, errors.max().item(), rounding_error)

    def _as_inputs(self, tokens: Sequence[int]) -> dict[str, Any]:
        ids = torch.tensor([list(tokens)])
        return {"input_ids": ids} | ({"mm_token_type_ids": 0 * ids} if self._sees else {})


def _turn_steps_into_images(inputs: dict[str, Any]) -> None:
    """GLM encodes each step of a clip as an image, and gives both one placeholder.

    So Transformers cannot place the two kinds in one prompt.
    """
    clips = inputs.pop("video_grid_thw").tolist()
    steps = [[1, height, width] for count, height, width in clips for _ in range(count)]
    stills = {}
    for kind, name, grids in (
        (1, "pixel_values", inputs["image_grid_thw"].tolist()),
        (2, "pixel_values_videos", steps),
    ):
        patches = inputs.pop(name).split([height * width for _, height, width in grids])
        stills[kind] = zip(grids, patches, strict=True)
    kinds = inputs["mm_token_type_ids"][0].unique_consecutive().tolist()
    ordered = [next(stills[kind]) for kind in kinds if kind]
    inputs["image_grid_thw"] = torch.tensor([grid for grid, _ in ordered])
    inputs["pixel_values"] = torch.cat([patches for _, patches in ordered])


def generated(reply: dict[str, Any]) -> tuple[list[int], list[float] | None]:
    """The tokens and log-probs in a reply from /generate."""
    entries = reply["meta_info"].get("output_token_logprobs")
    if entries is None:
        return reply["output_ids"], None
    return [entry[1] for entry in entries], [entry[0] for entry in entries]
