"""An SGLang plugin that gives a CPU's tower graphs, with only the CUDA graph stood in for."""

import contextlib

import torch

from tests.server.saboteur import in_worker


class Rerun:
    """A replay repeats the work on the same buffers."""

    def __init__(self, device):
        self.stream, self.run, self.record = None, lambda work: work(), lambda work: work


def register():
    if in_worker():
        from sglang_mm_resident._srt import tower
        from sglang_mm_resident._vision.tower import graphs

        graphs.Recorder, graphs.SIZES = Rerun, (32, 64)
        tower.LAYERS = tower.LAYERS._replace(capturing_ranks=contextlib.nullcontext)
        tower.rules.why_no_graphs_on_this_server = lambda _: None
        torch.cuda.mem_get_info = lambda _: (2**40, 2**40)
