"""The position kernels' twins in plain torch."""

import torch


def decode(
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    return _on_three_axes(deltas.index_select(0, slots).add_(seq_lens.clamp_min(1)).sub_(1), out)


def uniform(indices: torch.Tensor, slots: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    rows = slots.numel()
    by_row = indices.view(rows, indices.numel() // max(rows, 1))
    return _on_three_axes((by_row + deltas.index_select(0, slots).unsqueeze(1)).view(-1))


def ragged(
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    # Step up by each row's delta at its start and down at its end; a running sum fills between.
    row_deltas = deltas.index_select(0, slots)
    steps = deltas.new_zeros(indices.numel() + 1)
    steps.index_add_(0, starts, row_deltas).index_add_(0, starts + lengths, row_deltas.neg_())
    return _on_three_axes(steps[:-1].cumsum_(0).add_(indices))


def _on_three_axes(positions: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """A real (3, T) tensor, not an expanded one: EAGLE adds to it in place."""
    return torch.stack((positions,) * 3) if out is None else out.copy_(positions)
