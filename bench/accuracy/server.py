"""Describes the server behind a run, so that one results file never mixes two servers."""

import hashlib
import re
from typing import Any

from pydantic import BaseModel

from ..features import active

# Where it listens, what it logs and its secrets change no answer, and do not belong in the file.
_LEFT_OUT = re.compile(r"^--(host|log-.*|ssl-.*|dist-init-addr)$|-(port|key|key-b|password)$")
# These hold JSON for a storage service, often with its credentials.
_HASHED = re.compile(r"-(extra|watermark)-config$")


class Server(BaseModel):
    sglang_version: str | None = None
    mm_resident_version: str | None = None
    flags: dict[str, str] = {}
    switches: dict[str, bool | int | float | str | None] = {}
    features: list[str] | None = None  # those that are on; version 2 did not record them

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> "Server":
        """From SGLang's /server_info."""
        ours = info.get("mm_resident") or {}
        return cls(
            sglang_version=info.get("version"),
            mm_resident_version=ours.get("version"),
            flags=_flags(info.get("launch_command") or ""),
            switches=ours.get("switches") or {},
            features=sorted(active(ours)),
        )

    def settings(self, other: "Server") -> dict[str, object]:
        """Those that can be compared with `other`'s."""
        features = [] if other.features is None else self.features or []
        ours = {**self.switches, **dict.fromkeys(features, "on")}
        return {
            "SGLang": self.sglang_version,
            "sglang-mm-resident": self.mm_resident_version,
            **self.flags,
            **(ours if other.switches else {}),  # Against stock, every one of them would differ.
        }


def _flags(command: str) -> dict[str, str]:
    """The flags as typed: the resolved ones hold seeds and sizes that change at each start."""
    flags = {}
    for name, value in re.findall(r"(?:^| )(--[\w-]+)(.*?)(?= --|$)", command, re.DOTALL):
        value = value.removeprefix("=").strip()
        if _HASHED.search(name):
            value = f"sha256:{hashlib.sha256(value.encode()).hexdigest()[:16]}"
        if not _LEFT_OUT.search(name):
            flags[name] = value or "on"
    return flags
