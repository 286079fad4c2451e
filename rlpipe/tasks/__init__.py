"""Named tasks and their data."""

from rlpipe.tasks.locate import is_official, locate, locate_on_hub
from rlpipe.tasks.table import LOCOMOTION_STEP_LIMIT, TASKS, Task, task_of_file

__all__ = ["LOCOMOTION_STEP_LIMIT", "TASKS", "Task", "is_official", "locate", "locate_on_hub", "task_of_file"]
