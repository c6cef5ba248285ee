"""The servers that only a GPU can run. A start is dear, so each tries several things."""

from dataclasses import dataclass, field

from sglang_mm_resident._switches import ATTENTION, MIXED, MOE, RUN_STEPS, TOWER

SLOTS = 6
# With one decode graph, every smaller batch is padded. The servers share a GPU.
COMMON = (
    *("--max-running-requests", str(SLOTS), "--cuda-graph-bs-decode", str(SLOTS)),
    *("--max-total-tokens", "8192", "--mem-fraction-static", "0.97", "--decode-log-interval", "1"),
)
# DeepGEMM would compile for every batch size before it serves one.
COMMON_ENV = {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"}
RETRACT = {
    "SGLANG_TEST_RETRACT": "1",
    # A prompt of one piece fewer would be retracted again and again, before its first token.
    "SGLANG_TEST_RETRACT_INTERVAL": "11",
    # A tiny model's runs would be so long that a reply ended before its retraction.
    RUN_STEPS.variable: "2",
}
MIXING = RETRACT | {MIXED.variable: "1"}
UNMIXED = RETRACT | {MIXED.variable: "0"}
SGLANGS_ATTENTION = {ATTENTION.variable: "0"}
SMALL_STEPS = ("--cuda-graph-max-bs-prefill", "32")
# SGLang replays no graph of over twice a step's tokens.
BREAKABLE = (
    *("--cuda-graph-backend-prefill", "breakable"),
    *("--cuda-graph-bs-prefill", "16", "32", "64", "128"),
)
# Autotuning takes minutes, and only picks among matrix products.
COMPILE = ("--enable-torch-compile",), {"SGLANG_TORCH_COMPILE_MODE": "default"}
MANY_SLOTS = ("--max-running-requests", "256", "--cuda-graph-bs-decode", str(SLOTS), "256")
# A linear layer's state is cached only at multiples of 64 tokens, and only by a step that long.
LINEAR = (
    *("--max-mamba-cache-size", "96", "--mamba-track-interval", "64"),
    *("--cuda-graph-max-bs-prefill", "128"),
)
FP8_KV = ("--kv-cache-dtype", "fp8_e4m3", "--attention-backend", "triton")
NO_FLASH = ("--attention-backend=flashinfer", "--mm-attention-backend=triton_attn")
LORA = ("--lora-paths", "a={model}/adapter")
DRAFTS = ("--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4")
TREE = (
    *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", "{model}"),
    *("--speculative-eagle-topk", "2", *DRAFTS),
)
MTP = ("--speculative-algorithm", "NEXTN", "--speculative-eagle-topk", "1", *DRAFTS)


@dataclass(frozen=True)
class Mode:
    family: str
    flags: tuple = ()
    env: dict = field(default_factory=dict)
    dtype: str = "bfloat16"  # FlashInfer compiles anew for each type and head size
    head_size: int = 128
    stock: bool = False

    def flags_for(self, model):
        flags = (*COMMON, "--dtype", self.dtype, *self.flags)
        return [flag.format(model=model) for flag in flags]


MODES = {
    # If this one fails too, suspect the judge or the host.
    "stock": Mode("qwen2.5-vl", stock=True),
    "default": Mode("qwen3-vl", MANY_SLOTS),
    "flashinfer": Mode(
        "qwen3-vl", ("--attention-backend", "flashinfer", *BREAKABLE), UNMIXED | SGLANGS_ATTENTION
    ),
    # fa3 prefills, and FlashInfer decodes.
    "split_backends": Mode("qwen3-vl", env=UNMIXED | SGLANGS_ATTENTION),
    "fa3": Mode("qwen3-vl", SMALL_STEPS, MIXING | SGLANGS_ATTENTION),
    "paged": Mode("qwen2.5-vl", ("--page-size", "16", *SMALL_STEPS), MIXING, "float16"),
    "fp8_kv": Mode("qwen3-vl", (*FP8_KV, "--page-size=16", *SMALL_STEPS), MIXING),
    "no_flash": Mode("qwen3-vl", (*NO_FLASH, *SMALL_STEPS), MIXING),
    "lora": Mode("qwen2.5-vl", (*LORA, *SMALL_STEPS), MIXING),
    "fp8_dense": Mode("qwen2.5-vl-fp8", env=UNMIXED | {TOWER.variable: "0"}),
    "compile": Mode("qwen2.5-vl", *COMPILE, "float16"),
    "draft_tree": Mode("qwen2.5-vl", TREE, dtype="float16"),
    "moe_bf16": Mode("qwen3-vl-moe", SMALL_STEPS, MIXING),
    "moe_fp8": Mode("qwen3-vl-moe-fp8", SMALL_STEPS, MIXING),
    "moe_deep_gemm": Mode(
        "qwen3-vl-moe-fp8",
        ("--moe-runner-backend", "deep_gemm", *SMALL_STEPS),
        MIXING | {MOE.variable: "1"},
    ),
    "qwen35_mixed": Mode("qwen3.5", LINEAR, MIXING, head_size=256),
    "qwen35_fp8": Mode("qwen3.5-moe-fp8", LINEAR, MIXING, head_size=256),
    "qwen35_mtp": Mode("qwen3.5", (*LINEAR[:4], *MTP)),
    "glm4v_dense": Mode("glm4v", SMALL_STEPS, MIXING),
    "glm4v_experts": Mode("glm4v-moe", SMALL_STEPS, MIXING),
    "glm_ocr": Mode("glm-ocr", SMALL_STEPS, MIXING),
    "paddleocr": Mode("paddleocr-vl", SMALL_STEPS, MIXING),
}
