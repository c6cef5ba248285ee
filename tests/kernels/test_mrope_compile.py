"""The MRoPE kernel, compiled for real GPUs from the wrapper's real launches."""

import re
import subprocess
import tempfile

import pytest
import torch
from triton import knobs

from sglang_mm_resident.kernels._mrope.launch import plan
from sglang_mm_resident.kernels._mrope.op import checked_call
from tests.kernels import aot
from tests.kernels.mrope_cases import CASES, make_call

CPU = torch.device("cpu")
FUSED = {"norm": True, "kv_write": True}
# Between them, these take every branch of the kernel.
BUILDS = {
    "plain": ("qwen2.5-vl-7b", torch.bfloat16, {}),
    "fp32-cache": ("qwen2.5-vl-7b", torch.bfloat16, {"cache_dtype": torch.float32} | FUSED),
    "interleaved": ("qwen3-vl", torch.bfloat16, FUSED),
    "gptj": ("glm-4.1v", torch.float16, {"kv_write": True}),
    "partial": ("qwen3.5", torch.bfloat16, FUSED),
    "padded": ("head-192", torch.float32, {}),
}
# AMD has its own tiling. NVIDIA's targets differ only in the early launch.
NVIDIA_BUILDS = [(name, "sm_90") for name in BUILDS] + [
    ("interleaved", "sm_100"),
    ("gptj", "sm_80"),
]


def launch_of(call, target):
    tensors, geometry, eps = checked_call(**call)
    planned = plan(tensors, geometry, eps, chip=aot.CHIPS[target])
    (launch,) = aot.capture(lambda: planned(*tensors))
    return launch


def machine_code(compiled):
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.check_output(command, text=True)


def build_all():
    results = {}
    for name, target in NVIDIA_BUILDS + [(name, "gfx942") for name in BUILDS]:
        case, dtype, options = BUILDS[name]
        call, _ = make_call(CASES[case], CPU, dtype, **options)
        results[name, target] = machine_code(launch_of(call, target).compile(target))
    return results, {target: variants_while_serving(target) for target in aot.TARGETS}


def variants_while_serving(target):
    variants = set()
    for tokens in (1, 2, 7, 16, 17, 64):
        call, _ = make_call(CASES["qwen3-vl"], CPU, torch.bfloat16, **FUSED)
        qkv = torch.empty(tokens, 6144, dtype=torch.bfloat16)
        call["q"], call["k"], call["v"] = qkv.split([4096, 1024, 1024], dim=1)
        call["cos_sin_cache"] = call["cos_sin_cache"][:tokens]
        for name in ("key_buffer", "value_buffer"):
            call[name] = call[name].new_empty(tokens, 8, 128)
        wide = torch.empty(3, 128, dtype=torch.long)
        window = wide[:, tokens : 2 * tokens]
        for positions in (window, window.clone(), window[0], window.T.contiguous().T):
            call |= {"positions": positions, "slots": window[1]}
            variants.add(launch_of(call, target).variant(target))
    return variants


@pytest.fixture(scope="module")
def built():
    return aot.without_interpreter(build_all)


@pytest.mark.parametrize(("name", "target"), NVIDIA_BUILDS)
def test_nvidia_code_has_no_spills_and_128_bit_accesses(built, name, target):
    code = built[0][name, target]
    assert "STACK:0 " in code
    # Only v, which has few heads, may be too short to give each thread 128 bits.
    stores = re.findall(r"STG\S*", code)
    assert stores.count("STG.E.128") >= len(stores) - ("kv_write" in BUILDS[name][2])
    assert "LDG.E.128" in code


@pytest.mark.parametrize(("name", "target"), [b for b in NVIDIA_BUILDS if b[1] != "sm_80"])
def test_no_access_precedes_the_wait_for_the_previous_kernel(built, name, target):
    before, after = built[0][name, target].split("ACQBULK")
    assert not re.search("LDG|STG|PREEXIT", before)
    assert "LDG" in after


@pytest.mark.parametrize("name", BUILDS)
def test_amd_code_has_no_spills_and_128_bit_accesses(built, name):
    code = built[0][name, "gfx942"]
    assert ".vgpr_spill_count: 0" in code
    assert "load_dwordx4" in code
    assert "store_dwordx4" in code
    assert code.count("store_short") <= ("kv_write" in BUILDS[name][2])


@pytest.mark.parametrize("target", aot.TARGETS)
def test_one_compiled_kernel_serves_every_token_count(built, target):
    assert len(built[1][target]) == 1
