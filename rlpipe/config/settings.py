"""The types and ranges of the settings. Their default values stand in `configs/`.

A default here is only for run folders that were written before the setting existed, and gives what those runs did.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from rlpipe.envs.make import EnvSpec
from rlpipe.errors import RlpipeError
from rlpipe.formats.reader import READER_VERSION
from rlpipe.formats.roles import ROLES, ColumnRoles
from rlpipe.hub import COMMIT, LOCAL

TARGET = "_target_"

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
Number = Annotated[int, Field(ge=0, lt=2**63)]
Length = Annotated[int, Field(gt=0, lt=2**63)]
Size = Annotated[int, Field(gt=0, le=10**6)]
Side = Annotated[int, Field(gt=0, le=10**4)]
Copies = Annotated[int, Field(gt=0, le=10**4)]

# These change no score, beyond rounding. Any other setting, also a future one, keeps runs apart.
NEUTRAL = (
    *("device", "compile", "cuda.*", "data.follow_links", "data.frames", "encoder.cache", "log.*", "checkpoint.*"),
    *("eval.every", "eval.video", "eval.batch_size"),
)
# A run fills these in where they are left open.
FILLED_IN = (
    *("data.holdout", "data.reward_scale", "data.window_steps", "encoder.shift", "encoder.language"),
    *("online.ratio", "online.warmup", "online.schedule"),
)
RECORDED_ONLY = ("data.reader_version", "data.columns_read*", "data.revisions", "env.function")

_TYPES = ("bool", "float", "str")


def is_neutral(key: str, value: Any) -> bool:
    """Tell whether a setting changes no score. Of the ways to read frames, one changes their pixels."""
    return matches(key, NEUTRAL) and (key, value) != ("data.frames", "compact")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Cuda(Section):
    graph: bool = False
    table: Literal["auto", "host"] = "auto"
    tf32: bool | None = None
    cudnn_benchmark: bool | None = None


class Data(Section):
    path: str | Annotated[list[str], Field(min_length=1)] | None
    time_limit: Length | None
    cameras: list[str] | None
    image_size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None
    fps: PositiveFloat | None
    holdout: Annotated[float, Field(ge=0)] | None
    format: str | None = None
    columns: dict[str, str | list[str] | None] = Field(default_factory=dict, validate_default=True)
    weights: list[Annotated[float, Field(ge=0)]] | None = None
    reward_scale: PositiveFloat | Literal["auto"] | None = None
    normalize: Literal["quantile"] | None = None
    follow_links: bool = False
    frames: Literal["auto", "cache", "video", "compact"] = "cache"
    reader_version: Annotated[int, Field(ge=1, le=READER_VERSION)] = 1
    """It is recorded, and never typed."""
    columns_read: dict[str, list[str]] | None = None
    """The source's columns that played each role, whoever chose them. It is recorded too."""
    revisions: list[tuple[str, Annotated[str, Field(pattern=f"^({COMMIT}|{LOCAL})$")]]] | None = None
    """Each source from the hub, with the revision that was read. It is recorded too."""
    policy: str | None = None
    skip_damaged: bool = False
    timeout_at: Length | None = None
    cut_at: list[Number] | None = None
    exclude_episodes: list[Number] | None = None
    window: PositiveInt | None = None
    window_steps: PositiveInt | None = None
    qlearning_dataset: bool = False
    best_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    best_discount: Share = 0.99

    @field_validator("holdout")
    @classmethod
    def _is_a_share(cls, holdout: float | None) -> float | None:
        if holdout is not None and holdout >= 1:
            raise ValueError("it is a share of the episodes and not a count, so it must be below 1, such as 0.1")
        return holdout

    @field_validator("columns")
    @classmethod
    def _has_every_role(cls, columns: dict[str, Any]) -> dict[str, Any]:
        ColumnRoles.of(columns)
        return dict.fromkeys(ROLES) | columns

    @property
    def sources(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []


class Env(Section):
    id: str | list[str] | None
    kwargs: dict[str, Any]
    pad_observation: Annotated[int, Field(ge=0, le=10**6)]
    one_hot: bool = True
    instruction: str | None = None
    function: str | None = None
    """The name of the environment that `rlpipe.fit(env=...)` was given. It is recorded, and never typed."""

    @field_validator("id")
    @classmethod
    def _distinct(cls, ids: str | list[str] | None) -> str | list[str] | None:
        if isinstance(ids, list) and len(set(ids)) < len(ids):
            raise ValueError("each environment may stand once")
        return ids or None

    @property
    def ids(self) -> list[str]:
        return [self.id] if isinstance(self.id, str) else self.id or ([self.function] if self.function else [])

    @property
    def specs(self) -> list[EnvSpec]:
        return [
            EnvSpec(name, self.kwargs, self.pad_observation, self.one_hot, instruction=self.instruction)
            for name in self.ids
        ]


class Encoder(Section):
    name: str | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)
    shift: Annotated[int, Field(ge=0, le=1000)] | None = None
    cache: bool = True
    language: bool | None = False
    language_model: str = "sentence-transformers/all-MiniLM-L6-v2"

    @property
    def is_import(self) -> bool:
        """Whether `name` is a class of the user's, as MODULE.CLASS."""
        return "." in (self.name or "")


class Augment(Section):
    brightness: Share = 0.0
    contrast: Share = 0.0
    saturation: Share = 0.0
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    crop: Annotated[float, Field(ge=0, lt=1)] = 0.0
    instruction: Share = 0.0

    @property
    def of_frames(self) -> dict[str, float]:
        return {name: amount for name, amount in self.model_dump(exclude={"instruction"}).items() if amount}


class Action(Section):
    low: float | list[float] | None
    high: float | list[float] | None
    count: Size | None = None
    relative: bool = False
    absolute: list[int | str] | None = None


class Train(Section):
    steps: Number
    batch_size: Size
    clip: PositiveFloat | None
    schedule: Literal["constant", "cosine", "linear"] | None
    warmup: Number | None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None


class Online(Section):
    steps: Number
    ratio: Share | Literal["uniform"] | None
    warmup: NonNegativeInt | None
    updates_per_step: PositiveFloat
    envs: Copies
    collect: Literal["step", "episode"]
    capacity: PositiveInt
    max_steps: PositiveInt | None
    schedule: Literal["restart", "continue"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_earlier_releases_did(cls, values: Any) -> Any:
        """Keep the one schedule of a run that went online before the setting existed."""
        return {"schedule": "continue"} | values if isinstance(values, dict) and values.get("steps") else values


class Replay(Section):
    prioritized: bool
    alpha: Share
    beta: Share
    final_beta: Share


class Eval(Section):
    every: NonNegativeInt
    episodes: Annotated[int, Field(ge=0, le=10**6)]
    steps: Annotated[int, Field(gt=0, le=10**7)] | None
    epsilon: Share
    batch_size: Copies
    max_steps: PositiveInt | None
    seed: Seed | None
    video: bool | Literal["last"]
    reference_returns: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    delay: Annotated[int, Field(ge=0, le=10**6)] = 0
    env: str | None = None
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    agents: Annotated[int, Field(gt=0, le=1000)] | None = None
    policies: dict[str, str] = Field(default_factory=dict)
    mapping: dict[str, str] = Field(default_factory=dict)

    @field_validator("reference_returns")
    @classmethod
    def _apart(cls, returns: list[float] | None) -> list[float] | None:
        if returns and returns[0] == returns[1]:
            raise ValueError("the two returns must differ")
        return returns


class Stop(Section):
    metric: str | None = None
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.metric and self.at_least is None and self.at_most is None:
            raise ValueError("stop.metric needs stop.at_least or stop.at_most")
        return self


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
    seeds: Annotated[list[Seed], Field(min_length=1)] | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    amp: bool | Literal["bf16", "fp16"]
    compile: bool | Literal["auto"]
    cuda: Cuda = Cuda()
    out: str | None
    resume: str | None
    init: str | None
    data: Data
    env: Env
    encoder: Encoder = Encoder()
    augment: Augment = Augment()
    action: Action
    train: Train
    online: Online
    replay: Replay
    eval: Eval
    log: Log
    checkpoint: Checkpoint
    stop: Stop = Stop()

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int] | None) -> list[int] | None:
        if seeds and len(set(seeds)) < len(seeds):
            raise ValueError("each seed may stand once")
        return seeds

    @property
    def has_simulator(self) -> bool:
        return bool(self.env.ids) or self.eval.env is not None

    @property
    def starts_untrained(self) -> bool:
        """Whether online training starts from random weights."""
        return not self.train.steps and self.init is None

    @property
    def needs_data(self) -> bool:
        purely_online = self.online.steps and self.online.ratio == 1 and not self.train.steps
        return not purely_online or self.data.path is not None

    @property
    def env_arguments(self) -> dict[str, Any]:
        """Each environment's, by their keys on a command line."""
        sections = {"env.kwargs": self.env.kwargs, "eval.env_kwargs": self.eval.env_kwargs}
        return {f"{section}.{name}": value for section, own in sections.items() for name, value in own.items()}

    def replace(self, changes: Mapping[str, Any]) -> "Settings":
        """Return a validated copy with other values. The keys are those of a command line."""
        values = self.model_dump()
        for key, value in changes.items():
            *sections, leaf = key.split(".")
            section: Any = values
            for name in sections:
                section = section.get(name) if isinstance(section, dict) else None
            if not isinstance(section, dict):
                raise RlpipeError(f"unknown setting {key!r}")
            section[leaf] = value
        return validated(values)


def dotted(values: Mapping[str, Any], prefix: str = "", *, sections: bool = False) -> dict[str, Any]:
    """Flatten nested settings to the keys of a command line. With `sections`, each whole section is there too."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = dotted(value, f"{prefix}{key}.", sections=sections) if isinstance(value, dict) else {}
        flat |= nested | ({f"{prefix}{key}": value} if sections or not nested else {})
    return flat


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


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
            parts = [str(part) for part in problem["loc"] if str(part).isidentifier() and part not in _TYPES]
            given = "" if problem["type"].startswith("missing") else f"={problem['input']}"
            causes.setdefault(f"{prefix}{'.'.join(parts)}{given}", []).append(
                problem["msg"].lower().removeprefix("value error, ")
            )
        raise RlpipeError("\n".join(f"{name}: {', or '.join(cause)}" for name, cause in causes.items())) from error
