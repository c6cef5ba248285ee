"""Transformers' own model, as the judge of what a server generated."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from .prompts import Prompt

FP32_TOLERANCE = 2e-3
# In half precision, each token may stray this many times as far as Transformers' own worst.
_ROUNDING_MARGIN = 3
# That worst is taken over the likeliest tokens of each step. Unlikely ones stray further.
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
        self.processor = transformers.AutoProcessor.from_pretrained(model)

    def encode(self, prompt: Prompt, *, chat: bool = False, **options: Any) -> dict[str, Any]:
        text = prompt.text()
        if chat:
            text = self.processor.apply_chat_template(
                prompt.messages(), tokenize=False, add_generation_prompt=True
            )
        media: dict[str, Any] = {}
        if prompt.images:
            media["images"] = [image.pixels() for image in prompt.images]
        if prompt.videos:
            media["videos"] = [video.pixels() for video in prompt.videos]
            media["do_sample_frames"] = False
            media["video_metadata"] = [
                {"fps": v.fps, "total_num_frames": v.frames, "frames_indices": [*range(v.frames)]}
                for v in prompt.videos
            ]
        return dict(self.processor(text=[text], **media, **options, return_tensors="pt"))

    @torch.inference_mode()
    def logprobs(self, history: History, model: Any = None) -> torch.Tensor:
        """The distribution over each token of the last item, given everything before it.

        Items are encoded prompts or generated tokens. They run as one sequence with no cache, so
        Transformers derives each position from the tokens, not from a delta.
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
            model.model.rope_deltas = None  # or a text prompt would inherit the last one's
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


def generated(reply: dict[str, Any]) -> tuple[list[int], list[float] | None]:
    """The tokens and log-probs in a reply from /generate."""
    entries = reply["meta_info"].get("output_token_logprobs")
    if entries is None:
        return reply["output_ids"], None
    return [entry[1] for entry in entries], [entry[0] for entry in entries]
