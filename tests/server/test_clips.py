"""Clips whose time outruns their height and width, in a real server."""

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt, Video
from tests.server.client import check, generate

SLOW = Video(112, 84, 6, 1)


def test_text_follows_two_clips_of_different_rates(default_server, judge):
    check(default_server, judge, Prompt("A", SLOW, "B", Video(84, 56, 4, 2), "Which?"), 4)


def test_a_session_goes_on_from_a_clips_last_moment(default_server, judge):
    opened = default_server.post("/open_session", {"capacity_of_str_len": 4096})
    session, history, rid = opened.json(), [], None
    for turn in (Prompt("See", SLOW, "?"), Prompt("More"), Prompt(Image(56, 84), SLOW, "So?")):
        reply = generate(default_server, turn, 4, session_params={"id": session, "rid": rid})
        history.append(judge.encode(turn))
        found = judge.verdict(history, *generated(reply))
        assert found.right, (turn, found)
        history.append(generated(reply)[0])
        rid = reply["meta_info"]["id"]
    default_server.post("/close_session", {"session_id": session})


def test_frames_so_far_apart_that_time_passes_the_rotary_table_are_refused(default_server, judge):
    body = Prompt(Video(56, 56, 8, 1 / 400), "?").generate_body(2)
    reply = default_server.post("/generate", body)
    assert reply.status_code == 400 and "Send a shorter video" in reply.text
    check(default_server, judge, Prompt("Still", SLOW, "?"), 2)
