"""What the launcher and `check` both do before SGLang reads their flags."""

import os
from types import ModuleType

from sglang_mm_resident import _plugin, _switches
from sglang_mm_resident._errors import not_installed


def switch_on() -> bool:
    """Unless the user has switched us off. Returns whether we are on."""
    if not os.environ.get(_switches.PLUGIN.variable, "").strip():
        os.environ[_switches.PLUGIN.variable] = "1"
    return _plugin.wanted()


def load_sglang(argv: list[str]) -> ModuleType:
    """Its launcher's module, once the plugins are loaded."""
    _plugin.choose_platform(argv)

    # Importing SGLang picks the platform, so it has to come after the line above.
    try:
        from sglang import launch_server
        from sglang.srt.plugins import load_plugins
    except ImportError as error:
        raise not_installed(str(error)) from error

    load_plugins()
    if _switches.PLUGIN.on:
        from sglang_mm_resident._srt import seams
        from sglang_mm_resident._srt.front import launch

        seams.require(launch.seams())
    return launch_server
