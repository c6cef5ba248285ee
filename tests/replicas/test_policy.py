"""Where requests go, with no server. A replica's load is whatever a test leaves unfinished."""

import itertools
import random
import subprocess
import sys
from array import array
from collections import Counter

import pytest

from sglang_mm_resident._srt.replicas import policy
from sglang_mm_resident._srt.replicas.parts import Media, parts_of
from sglang_mm_resident._srt.replicas.policy import SLACK, Load, Policy


def image(name, tokens=900):
    return str(name).encode(), tokens


def parts(*pieces, tenant="", prefixes=True):
    """Each piece is an image, or text with a token for each character."""
    ids, media = array("q"), []
    for piece in pieces:
        if isinstance(piece, str):
            ids.extend(map(ord, piece))
        else:
            media.append(Media(len(ids), len(ids) + piece[1], piece[0]))
            ids.extend([0] * piece[1])
    return parts_of(tenant, ids, media, prefixes)


class Fleet:
    def __init__(self, replicas=2):
        self.policy, self.busy = Policy(replicas), [0] * replicas
        self.clock, self.outcomes = itertools.count(1), Counter()

    def start(self, *pieces, **options):
        now = next(self.clock)
        loads = [Load(requests, now) for requests in self.busy]
        replica, outcome = self.policy.choose(parts(*pieces, **options), loads, now)
        self.busy[replica] += 1
        self.outcomes[outcome] += 1
        return replica

    def ask(self, *pieces, **options):
        replica = self.start(*pieces, **options)
        self.busy[replica] -= 1
        return replica


def test_the_policy_needs_no_sglang():
    code = f"import sys, {policy.__name__}; sys.exit('sglang' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


LAYOUTS = {
    "question last": lambda page, question: (page, question),
    "question first": lambda page, question: (question, page),
    "small logo first": lambda page, question: (image("logo", 4), page, question),
    "large logo first": lambda page, question: (image("logo", page[1]), page, question),
    "logo last": lambda page, question: (question, page, image("logo", page[1])),
    "system prompt": lambda page, question: ("s" * 256 * (page[1] // 256), page, question),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [16, 3800])
@pytest.mark.parametrize("send", [Fleet.ask, Fleet.start])
def test_each_page_has_one_replica_and_pages_are_shared_out(layout, tokens, send):
    fleet, asked = Fleet(), list(itertools.product(range(12), ("Who?", "What?", "When?")))
    random.Random(0).shuffle(asked)
    homes = {(n, send(fleet, *LAYOUTS[layout](image(n, tokens), text))) for n, text in asked}
    assert len(homes) == 12
    assert 4 <= sum(replica for _, replica in homes) <= 8


def test_a_logo_soon_decides_nothing():
    fleet = Fleet(4)
    went = [fleet.ask(image("logo", 64), image(page), "Read it.") for page in range(42)]
    assert all(len(set(went[first : first + 4])) == 4 for first in range(2, 39))
    assert fleet.outcomes == {"misses": 41, "hits": 1}


@pytest.mark.parametrize("window", [8, 3])
def test_conversations_stay_where_they_began(window):
    """Some agents keep only their last few screenshots. Replies end in any order."""
    fleet, order = Fleet(), random.Random(0)
    history, homes = [[] for _ in range(16)], [[] for _ in range(16)]
    for turn in range(8):
        for user in order.sample(range(16), 16):
            if turn:
                fleet.busy[homes[user][-1]] -= 1
            history[user] += [image((user, turn)), "Clicked. Next?"]
            homes[user].append(fleet.start("s" * 600, *history[user][-2 * window :]))
    assert Counter(map(tuple, homes)) == {(0,) * 8: 8, (1,) * 8: 8}


def test_text_follows_its_keys():
    fleet, chats = Fleet(), ["a" * 300, "b" * 300]
    homes = [fleet.ask(chat) for chat in chats]
    assert [fleet.ask(chat + "more" * 99) for chat in reversed(chats)] == homes[::-1] == [1, 0]
    assert parts(chats[0], prefixes=False) == []


def test_the_larger_saving_wins():
    fleet, small, large = Fleet(), image("small", 300), image("large", 2000)
    _, home = fleet.ask(small), fleet.ask(large)
    assert fleet.ask(small, large) == home == 1


@pytest.mark.parametrize(("tokens", "more"), [(100, 1), (1000, 8), (3800, 30)])
def test_a_burst_spills_once_its_queue_outweighs_the_page(tokens, more):
    """Encoding and prefill make twice the page's tokens, and a reply counts as 256."""
    fleet = Fleet()
    went = [fleet.start(image("page", tokens), f"{n}?") for n in range(100)]
    assert went.index(1) == SLACK + more
    assert fleet.busy == [50, 50] and fleet.outcomes == {"misses": 1, "spills": 1, "hits": 98}


def test_heavy_requests_make_a_replica_busy_sooner():
    def spills(queued):
        fleet = Fleet()
        fleet.ask(image("page"))
        for n in range(SLACK + 2):
            fleet.policy.record(0, parts(*queued(n)), 1)
        fleet.busy[0] = SLACK + 2
        return fleet.ask(image("page")) == 1

    assert spills(lambda n: [image(n)]) and not spills(lambda n: ["Hello"])


def test_a_page_that_stays_popular_reaches_every_replica():
    fleet, running = Fleet(8), []
    for n in range(300):
        running.append(fleet.start(image("page", 3800), f"{n}?"))
        if n >= 16:
            fleet.busy[running.pop(0)] -= 1
    assert fleet.busy == [2] * 8


def test_an_idle_fleet_never_encodes_a_page_again():
    fleet = Fleet()
    assert {fleet.ask(image("page", 16), f"{n}?") for n in range(300)} == {0}


def test_requests_since_a_replicas_report_count_as_its_load():
    chooser, stale = Policy(2), [Load(0, 1.0), Load(4, 1.0)]
    went = [chooser.choose(parts(image(n)), stale, 2.0 + n)[0] for n in range(10)]
    assert Counter(went) == {0: 7, 1: 3}


def test_tenants_share_nothing():
    fleet = Fleet()
    assert [fleet.ask("s" * 300, image("page"), tenant=tenant) for tenant in "abba"] == [0, 1, 1, 0]
    assert fleet.outcomes == {"misses": 2, "hits": 2}


def test_the_least_recently_used_parts_are_forgotten(monkeypatch):
    monkeypatch.setattr(policy, "MOST_PARTS", 20)
    fleet = Fleet()
    for n in range(50):
        fleet.ask(image(n))
        fleet.ask(image("kept"))
    assert fleet.outcomes == {"misses": 51, "hits": 49}
    fleet.ask(image(0))
    assert fleet.outcomes["misses"] == 52
