"""A layer's decode attention over a shared prefix, beside FlashAttention 3 as SGLang calls it."""

import itertools

import torch

from .attention import SHAPES, compare
from .report import Report

PREFIXES, ROWS, OWN_KEYS = (1200, 3800, 11_600), (8, 32), 100


def measure() -> Report:
    if not torch.cuda.is_available():
        return Report(notes=["Shared attention is timed only on a GPU."])
    table = []
    for (model, shape), prefix, rows in itertools.product(SHAPES.items(), PREFIXES, ROWS):
        times = compare(shape, [(prefix + OWN_KEYS, 1)] * rows, prefix)
        table.append({"model": model, "prefix": prefix, "rows": rows, **times})
    return Report({"Decode attention over a shared prefix, one layer": table})
