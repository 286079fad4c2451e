"""What a named task consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from rlpipe.envs.make import EnvSpec
from rlpipe.schema import Recording


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    family: str | None = None
    """A name under which presets find it too."""
    urls: tuple[str, ...] = ()
    """The data's official address, then its mirrors."""
    hub_id: str | None = None
    """The data's name on the Hugging Face hub, in place of `urls`."""
    recipe: str | None = None
    """The module here whose `collect` makes the data, in place of `urls`."""
    env: EnvSpec | None = None
    envs: tuple[EnvSpec, ...] = ()
    """Where it is scored, if that is in several."""
    step_limit: int | None = None
    reference_returns: tuple[float, float] | None = None
    """The returns that score 0 and 100."""
    recorded_with_limit: bool = False
    """The recorder reset at `step_limit`, so the limit can stand in for missing timeouts."""
    terminal_resets: bool = True
    relabel: Callable[["Task", Recording], Recording] | None = None
    """Gives the data this task's rewards and terminals."""
    has_script: bool = False
    """`collect` can record its data, with a script."""
    algo: str = "iql"

    @property
    def has_data(self) -> bool:
        return bool(self.urls or self.hub_id or self.recipe)

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.urls[0]).name if self.urls else f"{self.name}.hdf5"

    @property
    def is_ogbench(self) -> bool:
        return self.family == "ogbench"
