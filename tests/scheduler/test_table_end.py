"""A clip whose time outruns its tokens must stay inside the rotary table."""

import torch

from sglang_mm_resident._srt.compat import MultimodalInputs


def run_with_room(rig, room):
    """A prompt whose last position leaves `room` more in the context."""
    req, table = rig.request(9, new_tokens=8), torch.arange(9).repeat(3, 1)
    delta = rig.scheduler.model_config.context_len - room - 9
    table[:, -1] += delta
    req.multimodal_inputs = MultimodalInputs(
        mm_items=[], mrope_positions=table, mrope_position_delta=torch.tensor([[delta]])
    )
    del rig.expected[req.rid]
    rig.submit(req)
    rig.drain()
    assert all(
        f.mrope_positions.max() < rig.scheduler.model_config.context_len for f in rig.forwards
    )
    return req


def test_a_reply_ends_where_the_positions_do(rig):
    req = run_with_room(rig, 3)
    assert (req.finished_reason.to_json()["type"], len(req.output_ids)) == ("length", 3)


def test_a_prompt_past_the_table_is_refused(rig):
    reason = run_with_room(rig, -5).finished_reason
    assert reason.status_code == 400 and "Send a shorter video" in reason.message
