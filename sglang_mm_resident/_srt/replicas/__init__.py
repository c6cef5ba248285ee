"""Under data parallelism, a request goes to the rank that holds its media and its keys.

`parts` and `policy` decide, with no SGLang. This module imports it late, so that they load alone.
"""

from typing import TYPE_CHECKING, Any

from sglang_mm_resident._srt import flags, status

if TYPE_CHECKING:
    from sglang_mm_resident._srt.seams import Seam

# With these the ranks come and go, or the controller sees no media.
_CONFLICTING_FLAGS = ("elastic_ep_backend", "use_ray", "language_only")


def seams() -> "list[Seam]":
    from sglang_mm_resident._srt.replicas.controller import ResidentController, count_every_step
    from sglang_mm_resident._srt.seams import Seam

    managers = "sglang.srt.managers"
    uses = ("__init__", "round_robin_scheduler", "send_control_message")
    return [
        Seam(
            f"{managers}.data_parallel_controller.DataParallelController", ResidentController, uses
        ),
        Seam(f"{managers}.scheduler.Scheduler.init_load_inquirer", count_every_step),
    ]


def prepare(runner: Any) -> None:
    if not runner.is_draft_worker:
        status.decide("replicas", why_not(runner.server_args), log=False)


def why_not(server_args: Any) -> str | None:
    from sglang.srt.arg_groups import overrides
    from sglang.srt.environ import envs

    config = overrides.resolving_view(server_args)
    for applies, reason in (
        (config.dp_size * config.attn_dp_size == 1, "--dp-size is 1"),
        (server_args.load_balance_method != "auto", "--load-balance-method is set"),
        (config.disaggregation_mode != "null", "--disaggregation-mode is set"),
        (config.nnodes > 1, "--nnodes is above 1, so the ranks' loads are out of sight"),
        (envs.SGLANG_LOAD_SNAPSHOT_USE_ZMQ.get(), "SGLANG_LOAD_SNAPSHOT_USE_ZMQ is set"),
        (envs.SGLANG_RUST_SERVER.get(), "SGLANG_RUST_SERVER is set"),
    ):
        if applies:
            return reason
    return flags.first_set(config, _CONFLICTING_FLAGS)
