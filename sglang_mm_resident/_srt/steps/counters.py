"""What the seams of a step count."""

from collections.abc import Iterable

from sglang_mm_resident._srt.known import STOCK_FIELDS
from sglang_mm_resident._srt.status import Counter, Reasons
from sglang_mm_resident.kernels._step_attention.plan import MOST_ROWS

RUNS = VISITS, STEPS = (
    Counter("runs.visits", "Batches that the scheduler chose"),
    Counter("runs.steps", "Steps that the device took for them"),
)
MIXED = REPLAYED, EAGER, SPREAD, UNMIXED, TOWER_STEPS = (
    Counter("mixed.replayed_steps", "Mixed steps replayed from a CUDA graph"),
    Counter("mixed.eager_steps", "Mixed steps that ran with no graph"),
    Counter("mixed.spread_steps", "Of both kinds, those that took a piece of a visit's prompts"),
    Counter("mixed.unmixed_steps", "Prefill steps that decoding requests sat out"),
    Counter("mixed.tower_steps", "Decode steps that followed a part of a large image"),
)
PREFILL_ONCE = FOLLOWERS, NOT_PREFILLED = (
    Counter("shared.followers", "Requests that waited for another's prefill"),
    Counter("shared.tokens_not_prefilled", "Tokens that followers gained by waiting"),
)
READ_ONCE = SHARED_DECODES, SHARED_MIXED, SHARED_REPLAYED, NOT_READ = (
    Counter("shared.decode.steps", "Decode steps that read a prefix once for its rows"),
    Counter("shared.mixed.steps", "Mixed steps that read a prefix once for its rows"),
    Counter("shared.mixed.replayed_steps", "Of those, the ones in a CUDA graph"),
    Counter("shared.keys_not_read", "Keys that a layer did not read for each row"),
)
LONG_STEPS = Counter("attention.long_steps", "Steps whose long prompts took SGLang's attention")
UNSHARED = Reasons(
    "shared.decode",
    "the attention of a step's decode rows",
    rows=f"the batch has over {MOST_ROWS} rows",
)
SINGLE_STEPS = Reasons(
    "runs",
    "a decode step",
    memory="the KV cache has no room for a run",
    rows="the batch has more rows than any decode graph",
    **{field: f"a request has {field}" for field in STOCK_FIELDS},
)


def start(counters: Iterable[Counter]) -> None:
    for counter in counters:
        counter.add(0)
