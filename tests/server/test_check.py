"""`sglang-mm-resident check` beside a real server."""

from bench.features import active
from bench.harness.prompts import Image, Prompt
from tests.check import command
from tests.server import client
from tests.server.launching import CPU


def test_check_foretells_the_server_and_passes_it(default_server, checkpoints, judge):
    client.check(default_server, judge, Prompt("Look:", Image(84, 112, 61), "?"))
    foretold = command.table("--model-path", checkpoints(), *CPU)
    live = command.table("--url", default_server.url)

    # Read another way, so that a feature which has no row is noticed.
    serving = active(default_server.counters()) - {"active"} | {"positions"}
    assert {name for name, (state, _) in live.items() if state == "on"} == serving
    decided = {name: row for name, row in foretold.items() if row[0] != "undecided"}
    assert decided == {name: live[name] for name in decided}
    assert {
        "positions",
        "media",
        "mixed",
        "shared",
        "moe",
        "replicas",
        "tower.graphs",
    } <= decided.keys()
