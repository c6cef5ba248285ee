"""Judged traffic for any family: crowds beside a running stream, and second turns."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.harness.judge import Judge, generated
from bench.harness.prompts import Image, Prompt
from bench.harness.server import Server
from tests.server import client


@dataclass(frozen=True)
class Conversations:
    server: Server
    judge: Judge

    def image(self, width, height, seed):
        """Of that many tokens, with no need to resize."""
        side = 2 * self.judge.model.config.vision_config.patch_size
        return Image(width * side, height * side, seed)

    def prompts(self, seed):
        """With a seed of its own, a test finds nothing cached."""
        return [
            Prompt("Look:", self.image(4, 4, seed), "What is it?"),
            Prompt(f"What is {seed} squared?"),
            Prompt(self.image(2, 5, seed), " or ", self.image(6, 3, seed), "Which?"),
            Prompt(self.image(8, 7, seed), "Why?"),
            Prompt(f"Count: {seed}, {seed + 1},"),
            Prompt("Tall", self.image(3, 6, seed)),
            Prompt(*(self.image(*size, seed) for size in ((5, 5), (4, 6), (2, 2))), "Three"),
        ]

    def _send(self, prompt, new_tokens, body):
        text = self.judge.text(prompt)
        return client.generate(self.server, prompt, new_tokens, text=text, **body)

    def _accept(self, history, reply, label):
        found = self.judge.verdict(history, *generated(reply))
        assert found.right, (label, found, found.tolerance, reply["meta_info"]["num_retractions"])
        return reply

    def alone(self, prompt, new_tokens=8):
        return self._accept([self.judge.encode(prompt)], self._send(prompt, new_tokens, {}), prompt)

    def together(self, prompts, new_tokens=24, **body):
        """Lengths differ, so requests finish apart and the waiting ones take over their slots."""
        # With few chunks, it seldom takes this process's time.
        stream = client.another_stream(self.server, stream_interval=50)
        with stream, ThreadPoolExecutor(len(prompts)) as threads:
            sent = [
                threads.submit(self._send, prompt, new_tokens + 2 * (i % 4), body)
                for i, prompt in enumerate(prompts)
            ]
        return [
            self._accept([self.judge.encode(prompt)], reply.result(), prompt)
            for prompt, reply in zip(prompts, sent, strict=True)
        ]

    def check_second_turns(self, seed):
        """Mixed steps leave keys and linear states in the cache, which later turns read.

        Returns the first turns' replies. SGLang notes a linear layer's state after each 64 tokens
        of a prefill piece, or at multiples of 64 in an answer, and caches a request's last note.
        """
        replies = []
        for width in (7, 13):  # one piece, then two
            prompt = Prompt(f"{seed}{width}:", self.image(width, 12, seed), "What is it?")
            replies += self.together([prompt], 12)
            reply = self.alone(Prompt(*prompt.parts, " And this?", self.image(2, 3, seed)))
            assert reply["meta_info"]["cached_tokens"] >= 64, (prompt, reply["meta_info"])
        crowded, lone = (Prompt(f"{seed}{mark} " + "a long story, " * 7) for mark in ":;")
        replies += self.together([crowded], 40)
        assert self._carry_on(crowded, replies[-1]) >= 64
        assert self._carry_on(lone, self.alone(lone, 40)) >= 128
        return replies

    def _carry_on(self, prompt, reply):
        """Returns the tokens found cached. It sends numbers, as random bytes are no valid text."""
        first, more = self.judge.encode(prompt), [*reply["output_ids"], 70, 71, 72]
        ids = [*first["input_ids"][0].tolist(), *more]
        reply = client.generate(self.server, prompt, text=None, input_ids=ids)
        return self._accept([first, more], reply, prompt)["meta_info"]["cached_tokens"]
