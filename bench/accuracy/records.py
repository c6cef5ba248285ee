"""The lines of a results file: one header, then a record for each request."""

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

from .server import Server

VERSION = 4

TaskName = Literal["mmmu", "chartqa", "gsm8k", "replay"]
_Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Letter = Annotated[str, StringConstraints(pattern="^[A-Z]$")]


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
