"""The benchmarks: where each one's questions are, how they are put, and what counts as right."""

from . import chartqa, gsm8k, mmmu, replay
from .base import Question, Task

TASKS = {task.name: task for task in (mmmu.TASK, chartqa.TASK, gsm8k.TASK)}

__all__ = ["TASKS", "Question", "Task", "replay"]
