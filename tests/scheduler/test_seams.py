"""Each seam is in force on this SGLang, and each way of losing one is noticed."""

import pytest
from sglang.srt.managers import mm_utils
from sglang.srt.model_executor import forward_batch_info, model_runner
from sglang.srt.plugins.hook_registry import HookRegistry

from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import flags, positions, seams, worker
from sglang_mm_resident._srt.front import launch
from sglang_mm_resident.kernels import _positions as kernels

RETRACTION = "extend_mrope_positions_for_retracted_request"


def test_every_seam_took_hold(started):
    assert seams.faults([*launch.seams(), *worker.seams()]) == []
    assert type(started.runner) is worker.ResidentModelRunner


def test_the_registry_sees_one_hook_a_target_and_so_warns_of_none(started):
    targets = [seam.target for seam in worker.seams()]
    assert len(set(targets)) < len(targets)
    assert {len(HookRegistry._hooks[target]) for target in targets} == {1}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda patch: patch.delattr(mm_utils, RETRACTION), f"{RETRACTION} does not exist"),
        (
            lambda patch: patch.setattr(
                mm_utils, RETRACTION, getattr(mm_utils, RETRACTION).__wrapped__
            ),
            f"{RETRACTION} was not hooked",
        ),
        (
            lambda patch: patch.setattr(mm_utils, RETRACTION, lambda table, output_ids_len: table),
            f"{RETRACTION} has no mrope_positions",
        ),
        (
            lambda patch: patch.delattr(
                forward_batch_info.ForwardBatch.__base__, "_compute_mrope_positions_decode"
            ),
            "ForwardBatch has no _compute_mrope_positions_decode",
        ),
        (
            lambda patch: patch.setattr(
                model_runner, "ModelRunner", model_runner.ModelRunner.__base__
            ),
            "ModelRunner was not hooked",
        ),
    ],
)
def test_lost_seam_is_named_with_the_supported_versions(started, monkeypatch, damage, message):
    damage(monkeypatch)
    with pytest.raises(LaunchError, match=rf"{message}.*versions: 0\.5\.23, 1\.0\.1"):
        launch.require_worker_seams()


@pytest.mark.parametrize("kernel", ["uniform", "ragged"])
def test_wrong_position_kernel_stops_the_launch(started, monkeypatch, kernel):
    right = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda *args: right(*args).roll(1, 1))
    monkeypatch.setattr(positions, "pool_of", lambda _: None)
    monkeypatch.setattr(positions.admission, "POOLS", {})
    with pytest.raises(LaunchError, match="SGLANG_MM_RESIDENT=0"):
        positions.prepare(started.runner)


@pytest.mark.parametrize(
    "target",
    [
        lambda mrope_positions, output_ids_len, device=None: None,
        lambda output_ids_len, mrope_positions: None,
    ],
    ids=["a new parameter", "another order"],
)
def test_a_changed_signature_stops_the_launch(started, monkeypatch, target):
    monkeypatch.setattr(getattr(mm_utils, RETRACTION), "__wrapped__", target)
    with pytest.raises(LaunchError, match=f"{RETRACTION} now takes"):
        launch.require_worker_seams()


def test_a_renamed_flag_is_not_taken_as_unset(started):
    with pytest.raises(LaunchError, match="no flag --enable-laura"):
        flags.first_set(started.runner.server_args, ["model_path", "enable_laura"])
