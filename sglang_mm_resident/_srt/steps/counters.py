"""What the seams of a step count."""

from collections.abc import Iterable

from sglang_mm_resident._srt.known import STOCK_FIELDS
from sglang_mm_resident._srt.status import Counter, Reasons
from sglang_mm_resident.kernels._shared_attention.plan import MOST_ROWS

RUNS = VISITS, STEPS = (
    Counter("runs.visits", "Batches that the scheduler chose"),
    Counter("runs.steps", "Steps that the device took for them"),
)
MIXED = REPLAYED, EAGER, UNMIXED, TOWER_STEPS = (
    Counter("mixed.replayed_steps", "Mixed steps replayed from a CUDA graph"),
    Counter("mixed.eager_steps", "Mixed steps that ran with no graph"),
    Counter("mixed.unmixed_steps", "Prefill steps that decoding requests sat out"),
    Counter("mixed.tower_steps", "Decode steps that followed a part of a large image"),
)
PREFILL_ONCE = FOLLOWERS, NOT_PREFILLED = (
    Counter("shared.followers", "Requests that waited for another's prefill"),
    Counter("shared.tokens_not_prefilled", "Tokens that followers gained by waiting"),
)
READ_ONCE = SHARED_DECODES, NOT_READ = (
    Counter("shared.decode.steps", "Decode steps that read a prefix once for its rows"),
    Counter("shared.keys_not_read", "Keys that a layer did not read for each row"),
)
READ_ONCE_MIXED = SHARED_MIXED, SHARED_REPLAYED = (
    Counter("shared.mixed.steps", "Mixed steps that read a prefix once for its rows"),
    Counter("shared.mixed.replayed_steps", "Of those, the ones in a full CUDA graph"),
)
UNSHARED = Reasons(
    "shared.decode",
    "the attention of a step's decode rows",
    rows=f"the batch has over {MOST_ROWS} rows",
    call="the model asks for more than plain attention",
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
