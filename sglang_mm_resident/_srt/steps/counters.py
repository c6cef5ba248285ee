"""What the seams of a step count."""

from sglang_mm_resident._srt.known import STOCK_FIELDS
from sglang_mm_resident._srt.status import Counter, Reasons
from sglang_mm_resident.kernels._step_attention.plan import MOST_ROWS

VISITS = Counter("runs.visits", "Batches that the scheduler chose")
STEPS = Counter("runs.steps", "Steps that the device took for them")
REPLAYED = Counter("mixed.replayed_steps", "Mixed steps replayed from a CUDA graph")
EAGER = Counter("mixed.eager_steps", "Mixed steps that ran with no graph")
UNMIXED = Counter("mixed.unmixed_steps", "Prefill steps that decoding requests sat out")
TOWER_STEPS = Counter("mixed.tower_steps", "Decode steps that followed a part of a large image")
FOLLOWERS = Counter("shared.followers", "Requests that waited for another's prefill")
NOT_PREFILLED = Counter("shared.tokens_not_prefilled", "Tokens that followers gained by waiting")
SHARED_DECODES = Counter("shared.decode.steps", "Decode steps that read a prefix only once")
SHARED_MIXED = Counter("shared.mixed.steps", "Mixed steps that read a prefix only once")
SHARED_REPLAYED = Counter("shared.mixed.replayed_steps", "Of those, the ones in a CUDA graph")
NOT_READ = Counter("shared.keys_not_read", "Keys that a layer did not read for each row")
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
