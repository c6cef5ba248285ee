"""What this worker reports under `mm_resident` in /server_info.

Counts are summed over data-parallel ranks; facts are the same on every rank. A dotted name
nests: "moe.stock_calls" is reported as {"moe": {"stock_calls": ...}}.
"""

from collections import defaultdict

counts: defaultdict[str, int] = defaultdict(int)
facts: dict[str, str | bool | int] = {}
