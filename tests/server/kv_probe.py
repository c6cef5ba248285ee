"""An SGLang plugin. It acts on an order file when /server_info next reaches the scheduler."""

import os
from pathlib import Path

import torch

DIRECTORY = "KV_PROBE_DIRECTORY"
removed = {}


def obey(scheduler, *_):
    from sglang_mm_resident._srt.rotary.fusion import is_fused

    order_file = Path(os.environ[DIRECTORY], "order")
    if not order_file.exists():
        return
    runner = scheduler.tp_worker.model_runner
    pool, order = runner.token_to_kv_pool, order_file.read_text()
    order_file.unlink()
    buffers = [*pool.k_buffer, *pool.v_buffer]
    if order == "dump":
        torch.save(torch.stack(buffers), order_file.with_name("kv.pt"))
        return
    for buffer in buffers:
        buffer.zero_()
    for layer in runner.model.modules():
        if order == "unfused" and is_fused(layer):
            removed[layer] = vars(layer).pop("forward")
        elif layer in removed:
            layer.forward = removed.pop(layer)


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"
    HookRegistry.register(target, obey, HookType.BEFORE)
