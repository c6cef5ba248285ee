"""The shipped alerts, judged by Prometheus's own `promtool`, which `make test` installs."""

import re
import subprocess
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "sglang_mm_resident"


def test_each_alert_fires_when_it_should_and_only_then():
    command = ["promtool", "test", "rules", Path(__file__).with_name("alerts.yml")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_alerts_read_counters_that_exist():
    source = "".join(path.read_text() for path in (PACKAGE / "_srt").rglob("*.py"))
    counters = re.findall(r'Counter\(\s*"([\w.]+)"', source)
    counters += [f"{name}.stock_reasons" for name in re.findall(r'Reasons\(\s*"(\w+)"', source)]
    used = re.findall(r"sglang:mm_resident_(\w+)_total", (PACKAGE / "alerts.yml").read_text())
    assert used and set(used) <= {name.replace(".", "_") for name in counters}
