"""Named tasks and their data."""

from rlpipe.tasks.locate import is_minari_id, is_official, locate, locate_source, named_task
from rlpipe.tasks.table import LOCOMOTION_STEP_LIMIT, TASKS, Task, task_of_file

__all__ = [
    "LOCOMOTION_STEP_LIMIT",
    "TASKS",
    "Task",
    "is_minari_id",
    "is_official",
    "locate",
    "locate_source",
    "named_task",
    "task_of_file",
]
