"""The servers that only a GPU can run. All have heads of 128, as the real models do."""

from dataclasses import dataclass, field

from sglang_mm_resident._switches import MIXED, TOWER

SLOTS = 6
# With one decode graph, every smaller batch is padded. The servers share a GPU.
# Qwen3-VL would otherwise decode with FlashInfer, which not every host has.
COMMON = (
    *("--attention-backend", "fa3"),
    *("--max-running-requests", str(SLOTS), "--cuda-graph-bs-decode", str(SLOTS)),
    *("--max-total-tokens", "8192", "--mem-fraction-static", "0.97", "--decode-log-interval", "1"),
)
RETRACT = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
SMALL_STEPS = ("--cuda-graph-max-bs-prefill", "32")
BREAKABLE = ("--cuda-graph-backend-prefill", "breakable", "--cuda-graph-bs-prefill")
# Autotuning takes minutes, and only picks among matrix products.
COMPILE = ("--enable-torch-compile",), {"SGLANG_TORCH_COMPILE_MODE": "default"}
MANY_SLOTS = ("--max-running-requests", "256", "--cuda-graph-bs-decode", str(SLOTS), "256")


@dataclass(frozen=True)
class Mode:
    family: str
    dtype: str
    flags: tuple = ()
    env: dict = field(default_factory=dict)
    stock: bool = False

    def flags_for(self, model):
        flags = (*COMMON, "--dtype", self.dtype, *self.flags)
        return [flag.format(model=model) for flag in flags]


def speculation(branches):
    return (
        *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", "{model}"),
        *("--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4"),
        *("--speculative-eagle-topk", str(branches)),
    )


MODES = {
    # If this one fails too, suspect the judge or the host.
    "stock": Mode("qwen2.5-vl", "bfloat16", stock=True),
    "prefill-graphs": Mode("qwen3-vl", "bfloat16", (*BREAKABLE, "16", "32", "64", "128"), RETRACT),
    "mixed-qwen2.5": Mode("qwen2.5-vl", "bfloat16", SMALL_STEPS, RETRACT | {MIXED.variable: "1"}),
    "mixed-qwen3": Mode("qwen3-vl", "float16", SMALL_STEPS, RETRACT | {MIXED.variable: "1"}),
    "default": Mode("qwen3-vl", "bfloat16", MANY_SLOTS),
    "unmixed": Mode(
        "qwen2.5-vl", "float16", env=RETRACT | {MIXED.variable: "0", TOWER.variable: "0"}
    ),
    "compile": Mode("qwen2.5-vl", "float16", *COMPILE),
    "draft-chain": Mode("qwen2.5-vl", "float16", speculation(1), {MIXED.variable: "1"}),
    "draft-tree": Mode("qwen2.5-vl", "float16", speculation(2)),
}
