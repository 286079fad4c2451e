"""The types and ranges of the settings. Their default values stand in `configs/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from rlpipe.envs.make import EnvSpec
from rlpipe.errors import RlpipeError

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Data(Section):
    path: str | None
    time_limit: PositiveInt | None
    # A default here is for the run folders that lack the setting.
    cameras: list[str] | None = None
    image_size: PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    fps: PositiveFloat | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = 0


class Env(Section):
    id: str | None
    kwargs: dict[str, Any]
    pad_observation: NonNegativeInt

    @property
    def spec(self) -> EnvSpec | None:
        return EnvSpec(self.id, self.kwargs, self.pad_observation) if self.id else None


class Action(Section):
    low: float | list[float] | None
    high: float | list[float] | None


class Train(Section):
    steps: NonNegativeInt
    batch_size: PositiveInt
    clip: PositiveFloat | None
    schedule: Literal["constant", "cosine", "linear"] | None
    warmup: NonNegativeInt | None


class Eval(Section):
    every: NonNegativeInt
    episodes: NonNegativeInt
    batch_size: PositiveInt
    max_steps: PositiveInt | None
    seed: Seed
    video: bool | Literal["last"]


class Log(Section):
    every: NonNegativeInt
    logger: Literal["tensorboard", "wandb"] | None
    project: str


class Checkpoint(Section):
    every: NonNegativeInt
    keep: PositiveInt


class Settings(Section):
    task: str
    algo_name: str
    algo: dict[str, Any]
    seed: Seed
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    amp: bool | Literal["bf16", "fp16"]
    compile: bool | Literal["auto"]
    out: str | None
    resume: str | None
    init: str | None
    data: Data
    env: Env
    action: Action
    train: Train
    eval: Eval
    log: Log
    checkpoint: Checkpoint


def validated(values: dict[str, Any]) -> Settings:
    with explained():
        return Settings.model_validate(values)


@contextmanager
def explained(prefix: str = "") -> Iterator[None]:
    """Turn pydantic's report into one line per setting, spelled as on the command line."""
    try:
        yield
    except ValidationError as error:
        causes: dict[str, list[str]] = {}
        for problem in error.errors():
            # A union adds the name of each type that it tried to the location.
            parts = [str(part) for part in problem["loc"] if str(part).isidentifier() and part not in ("bool", "float")]
            given = "" if problem["type"].startswith("missing") else f"={problem['input']}"
            causes.setdefault(f"{prefix}{'.'.join(parts)}{given}", []).append(problem["msg"].lower())
        raise RlpipeError("\n".join(f"{name}: {', or '.join(cause)}" for name, cause in causes.items())) from error
