"""The reasons for which a sound launch may leave a feature off. `check` knows them by code."""

from enum import Enum


class Excused(str):
    """A reason's text, with its code."""

    code: str


class Excuse(Enum):
    NEEDS_SGLANG_1 = "{} needs SGLang 1.0.1"
    OPT_IN = "{}, so it takes {}=1"
    NO_MEDIA = "the model takes no media"
    OTHER_FAMILY = "{} is not one of our model families"
    NO_MROPE = "the model does not use MRoPE"
    IGNORES_DELTA = "--rl-on-policy-target ignores the delta on purpose"
    OWN_KERNEL = "{} has its own fused kernel on {}"
    OWN_ROTATION = "no attention layer of {} uses SGLang's MRoPE module"

    @property
    def code(self) -> str:
        return self.name.lower()

    def __call__(self, *details: str) -> Excused:
        reason = Excused(self.value.format(*details))
        reason.code = self.code
        return reason
