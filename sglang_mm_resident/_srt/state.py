"""The one object that holds a scheduler process's state. A draft model's runner shares it."""

from typing import Any, TypeVar

Part = TypeVar("Part")


class WorkerState:
    """Each feature keeps its part here under that part's class, so that none imports another."""

    def __init__(self) -> None:
        self._parts: dict[type, Any] = {}

    def put(self, part: Part) -> Part:
        self._parts[type(part)] = part
        return part

    def get(self, kind: type[Part]) -> Part | None:
        return self._parts.get(kind)

    def of(self, kind: type[Part]) -> Part:
        """For a part that is simply empty until its feature serves."""
        return self._parts[kind] if kind in self._parts else self.put(kind())

    def __getitem__(self, kind: type[Part]) -> Part:
        return self._parts[kind]


# Many of SGLang's functions that we hook are given nothing that leads to the model runner.
STATE = WorkerState()
