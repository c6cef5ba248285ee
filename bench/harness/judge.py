"""Transformers' own model, as the judge of what a server generated."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from .prompts import Prompt

FP32_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Verdict:
    same_tokens: bool
    logprob_error: float

    @property
    def right(self) -> bool:
        return self.same_tokens and self.logprob_error <= FP32_TOLERANCE


class Judge:
    def __init__(self, model: str | Path) -> None:
        transformers.logging.disable_progress_bar()
        self._sees = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
        auto = (
            transformers.AutoModelForImageTextToText
            if self._sees
            else transformers.AutoModelForCausalLM
        )
        self.model = auto.from_pretrained(model, dtype=torch.float32).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(model)

    def encode(self, prompt: Prompt, *, chat: bool = False) -> dict[str, Any]:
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
        return dict(self.processor(text=[text], **media, return_tensors="pt"))

    @torch.inference_mode()
    def logprobs(self, history: Sequence[dict[str, Any] | Sequence[int]]) -> torch.Tensor:
        """The distribution over each token of the last item, given everything before it.

        Items are encoded prompts or generated tokens. They run as one sequence with no cache, so
        Transformers derives each position from the tokens, not from a delta.
        """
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
            self.model.model.rope_deltas = None  # or a text prompt would inherit the last one's
        logits = self.model(**inputs, use_cache=False, logits_to_keep=count + 1).logits
        return logits[0, :-1].float().log_softmax(-1)

    def verdict(
        self,
        history: Sequence[dict[str, Any] | Sequence[int]],
        tokens: Sequence[int],
        logprobs: Sequence[float] | None,
    ) -> Verdict:
        """Judge a greedy continuation. Without log-probs, measure the gap to the best token."""
        expected = self.logprobs([*history, tokens])
        chosen = expected[range(len(tokens)), list(tokens)]
        claimed = expected.amax(-1) if logprobs is None else torch.tensor(logprobs)
        error = (chosen - claimed).abs().max().item()
        return Verdict(expected.argmax(-1).tolist() == list(tokens), error)

    def _as_inputs(self, tokens: Sequence[int]) -> dict[str, Any]:
        ids = torch.tensor([list(tokens)])
        return {"input_ids": ids} | ({"mm_token_type_ids": 0 * ids} if self._sees else {})


def generated(reply: dict[str, Any]) -> tuple[list[int], list[float] | None]:
    """The tokens and log-probs in a reply from /generate."""
    entries = reply["meta_info"].get("output_token_logprobs")
    if entries is None:
        return reply["output_ids"], None
    return [entry[1] for entry in entries], [entry[0] for entry in entries]
