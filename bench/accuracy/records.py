"""The lines of a results file: one header, then a record for each request."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    StringConstraints,
    ValidationError,
    model_validator,
)

from ..features import active

VERSION = 4

TaskName = Literal["mmmu", "chartqa", "gsm8k", "replay"]
_Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Letter = Annotated[str, StringConstraints(pattern="^[A-Z]$")]
# Where it listens, what it logs and its secrets change no answer, and do not belong in the file.
_LEFT_OUT = re.compile(r"^--(host|log-.*|ssl-.*|dist-init-addr)$|-(port|key|key-b|password)$")
# These hold JSON for a storage service, often with its credentials.
_HASHED = re.compile(r"-(extra|watermark)-config$")


class Server(BaseModel):
    """What served a run, so that one file never mixes two servers."""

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


class Header(BaseModel):
    """The settings that responses depend on. A run resumes only if all of them match."""

    version: int = VERSION
    task: TaskName
    model: str
    mm_resident: bool
    max_tokens: int
    extra_body: dict[str, Any]
    server: Server | None = None  # Version 1 did not record it.

    def differences(self, new: "Header") -> list[str]:
        before, after = (header.model_dump(exclude={"version", "server"}) for header in (self, new))
        if self.server and new.server:
            before |= self.server.settings(new.server)
            after |= new.server.settings(self.server)
        return [
            f"{name} was {_show(before.get(name))}, now {_show(after.get(name))}"
            for name in before | after
            if before.get(name) != after.get(name)
        ]


def _show(value: object) -> str:
    return "absent" if value is None else repr(value)


class Record(BaseModel):
    """A question's key and its response. The field names are those of MMMU's own outputs."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: _Key
    name: str | None = None  # a batch file's custom_id
    subject: str | None = None
    question_type: Literal["multiple-choice", "short-answer", "open"]
    answer: _Key | Annotated[list[_Key], Field(min_length=1)] = []  # A replay may have none.
    index2ans: dict[_Letter, str] | None = None
    prompt_sha256: str | None = None
    response: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    tokens: list[int] = []  # These are a replay's: the reply, and each step's likeliest tokens.
    logprobs: list[dict[int, FiniteFloat]] = []
    media_options: list[str] = []

    @property
    def label(self) -> str:
        return self.name or self.id

    @property
    def keys(self) -> list[str]:
        """Every accepted answer."""
        return [self.answer] if isinstance(self.answer, str) else self.answer

    @property
    def options(self) -> dict[str, str]:
        return (self.index2ans or {}) if self.question_type == "multiple-choice" else {}

    @model_validator(mode="after")
    def _check_options(self) -> "Record":
        if self.question_type == "multiple-choice":
            if not self.options:
                raise ValueError("a multiple-choice question needs its options (index2ans)")
            if not self.options.keys() >= set(self.keys):
                raise ValueError(f"the answer {self.answer!r} is not one of the options")
        return self


def explain(error: Exception) -> str:
    """One line for what pydantic reports in several."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    return f"{first['loc'][0]!r}: {message}" if first["loc"] else message
