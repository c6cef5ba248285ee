"""Serve a model through our launcher, chat with it, and compare the replies with Transformers."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from .errors import unwind_on_signals
from .harness import checkpoint
from .harness.files import Logo, PhoneClip, PhonePhoto
from .harness.judge import Judge, generated
from .harness.prompts import Prompt
from .harness.server import Server, ServerError, serve

CHATS = {
    "text": Prompt("What is the capital of France?"),
    "JPEG": Prompt(PhonePhoto(320, 240), "Describe this photo."),
    "PNG, JPEG": Prompt(Logo(196, 112, 1), PhonePhoto(112, 168, 2), "What differs?"),
    "MP4": Prompt(PhoneClip(320, 240), "What happens?"),
}


def chat(server: Server, prompt: Prompt) -> dict[str, Any]:
    # A checkpoint's own default penalty would move the server off Transformers' greedy choice.
    body = {"messages": prompt.messages(), "temperature": 0, "repetition_penalty": 1.0}
    body |= {"model": "demo", "max_tokens": 12, "logprobs": True, "return_meta_info": True}
    response = server.post("/v1/chat/completions", body)
    if not response.ok:
        raise ServerError(f"the server refused a chat: {response.text}")
    return response.json()["choices"][0]


def run(model: str | Path, half_precision: str) -> bool:
    on_gpu = torch.accelerator.is_available()
    dtype = half_precision if on_gpu else "float32"  # GPU attention kernels have no fp32
    flags = ["--max-total-tokens", "8192", "--dtype", dtype] if on_gpu else ["--device", "cpu"]
    print(f"Starting the server on {'the GPU' if on_gpu else 'CPU'}...", flush=True)
    with serve(model, flags, progress=True) as server:
        replies = {name: chat(server, prompt) for name, prompt in CHATS.items()}
        counters = server.counters()
    print("Server stopped. Comparing with Transformers in fp32...", flush=True)

    judge, all_right = Judge(model, dtype), True
    for name, reply in replies.items():
        found = judge.verdict([judge.encode(CHATS[name], chat=True)], *generated(reply))
        all_right &= found.right
        print(
            f"  {name:<10}  {'ok' if found.right else 'WRONG'}: "
            f"{'same' if found.same_tokens else 'different'} tokens, log-probs within "
            f"{found.logprob_error:.1e}  {reply['message']['content']!a}"
        )
    print("mm_resident:", json.dumps(counters, indent=2))
    return all_right and counters["decode_steps"] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", help="default: a tiny random Qwen2.5-VL, built offline")
    model = parser.parse_args().model_path
    with tempfile.TemporaryDirectory() as directory:
        if not model:
            print("Building a tiny Qwen2.5-VL. Its weights are random, so it speaks noise.")
        try:  # A real model can overflow float16, in which the tiny one is judged more tightly.
            passed = (
                run(model, "bfloat16")
                if model
                else run(checkpoint.build(Path(directory)), "float16")
            )
        except ServerError as error:
            sys.exit(str(error))
    print("Passed: the server agrees with Transformers." if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    unwind_on_signals()
    main()
