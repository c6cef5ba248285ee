"""A shared prefix in a real server, with pages of several tokens."""

from tests.server.sharing import ask_together, questions


def test_questions_about_an_image_share_its_prefill_and_its_keys(servers, judges):
    server = servers("--page-size", "4", family="qwen3-vl")
    prompts = questions(8, side=512, words=16)
    prefilled = ask_together(server, judges("qwen3-vl"), prompts, new_tokens=24)
    preamble, image, question = 16 * 18, 16 * 16, 20
    assert prefilled <= preamble + 2 * image + image // 4 + 9 * question
    counters = server.counters()["shared"]
    assert counters["keys_not_read"] > 7 * preamble * 8 and counters["decode"]["steps"] > 8
