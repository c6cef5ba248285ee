"""What the launcher and the entry points decide before SGLang is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_mm_resident import __version__, _plugin, _switches
from sglang_mm_resident._srt import status


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG")}
    monkeypatch.setattr(os, "environ", clean)


@pytest.mark.parametrize(
    ("argv", "config", "device"),
    [
        (["--model-path", "m", "--device", "cpu"], "", "cpu"),
        (["--device=cpu"], "", "cpu"),
        (["--config", "flags.yaml"], "\ufeffdevice: cpu\r\ntp-size: 2\r\n", "cpu"),
        (["--config", "flags.yaml", "--device", "cuda"], "device: cpu", "cuda"),
        (["--config", "flags.yaml"], "tp-size: [", None),
        (["--config", "missing.yaml"], "", None),
        (["--served-model-name", "cpu", "--device-ids", "0"], "", None),
    ],
)
def test_requested_device(argv, config, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags.yaml").write_text(config, encoding="utf-8")
    assert _plugin.requested_device(argv) == device


@pytest.mark.parametrize(
    ("env", "flags", "active"),
    [
        ({}, ["--device", "cpu"], False),
        ({"SGLANG_MM_RESIDENT": "1"}, [], False),
        ({"SGLANG_MM_RESIDENT": "1", "SGLANG_USE_CPU_ENGINE": "1"}, ["--device", "cpu"], False),
        ({"SGLANG_MM_RESIDENT": "1"}, ["--device", "cpu"], True),
        ({"SGLANG_PLATFORM": "mm_resident_cpu"}, [], True),
    ],
)
def test_cpu_platform_only_on_request(env, flags, active, monkeypatch):
    os.environ.update(env, CUDA_VISIBLE_DEVICES="0")
    monkeypatch.setattr(sys, "argv", ["-m", *flags])
    assert (_plugin.cpu_platform() is not None) == active
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ("" if active else "0")


def test_installing_hooks_nothing():
    probe = (
        "import sys; from sglang_mm_resident import _plugin; _plugin.register();"
        "_plugin.cpu_platform(); print([m for m in sys.modules if 'srt' in m or m == 'torch'])"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], env=os.environ) == b"[]\n"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SGLANG_PLUGINS": "other"}, "SGLANG_PLUGINS=other excludes our plugin: add mm_resident"),
        ({"SGLANG_PLATFORM": "vendor"}, "SGLANG_PLATFORM=vendor makes SGLang skip our plugin"),
        ({"SGLANG_MM_RESIDENT_MOE": "maybe"}, "SGLANG_MM_RESIDENT_MOE must be 0 or 1"),
        ({"SGLANG_MM_RESIDENT": "maybe"}, "SGLANG_MM_RESIDENT must be 0 or 1"),
    ],
)
def test_launcher_names_a_setting_that_defeats_it(env, message):
    done = launcher(env=env)
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr


def launcher(*flags, env=None):
    command = [sys.executable, "-m", "sglang_mm_resident.launch_server", *flags]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)


@pytest.mark.parametrize("entry_point", [_plugin.register, _plugin.cpu_platform])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"SGLANG_MM_RESIDENT": "maybe"}, "must be 0 or 1"),
        ({"SGLANG_MM_RESIDENT": "1", "SGLANG_MM_RESIDENT_MOE": "2"}, "_MOE must be 0 or 1"),
        ({"SGLANG_MM_RESIDENT": "1", "SGLANG_PLUGINS": "other"}, "excludes our plugin"),
    ],
)
def test_other_launchers_stop_too(entry_point, env, message):
    """SGLang swallows any Exception that an entry point raises."""
    os.environ.update(env)
    with pytest.raises(SystemExit, match=message):
        entry_point()


def test_off_is_off_whatever_else_is_wrong():
    os.environ.update(SGLANG_MM_RESIDENT="0", SGLANG_MM_RESIDENT_MOE="2", SGLANG_PLUGINS="other")
    assert not _plugin.wanted()


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("SGLANG_MM_RESIDENT_FUSEKV", "SGLANG_MM_RESIDENT_FUSE_KV"),
        ("SGLANG_MM_RESIDENT_TUNNING", "SGLANG_MM_RESIDENT_TUNING"),
        ("sglang_mm_resident_moe", "SGLANG_MM_RESIDENT_MOE"),
    ],
)
def test_an_unknown_switch_is_logged_with_the_nearest(name, nearest, caplog):
    os.environ.update({name: "1", "SGLANG_MM_RESIDENT_ROTARY": "0"})
    _plugin.register()
    (message,) = caplog.messages
    assert name in message and message.endswith(f"Is it {nearest}?")


def test_version():
    assert launcher("--version").stdout.startswith(f"sglang-mm-resident {__version__} (SGLang ")


def test_help_and_the_operators_page_list_every_switch():
    done = launcher("--help")
    page = (Path(__file__).parents[1] / "docs/operating.md").read_text()
    assert done.returncode == 0 and "--tensor-parallel-size" in done.stdout
    for switch in _switches.every():
        assert switch.meaning and switch.meaning in done.stdout, switch.variable
        assert f"| `{switch.variable}` |" in page


def test_ranks_add_their_counts_and_share_their_facts():
    first = {"active": True, "backend": "triton", "steps_by_mode": {"decode": 2}}
    second = first | {"steps_by_mode": {"decode": 3, "mixed": 1}}
    assert status.total([first, second]) == first | {"steps_by_mode": {"decode": 5, "mixed": 1}}
