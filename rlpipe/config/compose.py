"""Compose settings from `configs/`, the table of tasks and a command line."""

import functools
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlpipe.config.settings import RECORDED_ONLY, Settings, dotted, matches, validated
from rlpipe.errors import RlpipeError, import_extra, unknown_name
from rlpipe.formats.reader import READER_VERSION
from rlpipe.tasks import TASKS

CUSTOM = "custom"
TABLE = "table"
"""Stands for the task in the presets of a run on a table."""
FINETUNING = "finetuning"
"""Stands for the task in the preset that gives `online.ratio` for a trained policy."""
_LARGE_FAMILIES = ("ogbench", "metaworld")
_SEARCH_PATH = "hydra.searchpath="

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ALGORITHMS = sorted(path.stem for path in (CONFIG_FOLDER / "algo").glob("*.yaml"))

_COMPOSING = threading.RLock()  # Hydra's state is global
_OPEN_SECTIONS = ("env.kwargs.", "encoder.kwargs.", "eval.env_kwargs.", "eval.policies.", "eval.mapping.")
_PATH_OVERRIDE = re.compile(
    r"(env\.instruction|data\.path|algo\.pretrained|algo\.table|encoder\.language_model|\+*encoder\.kwargs\.pretrained|\+*eval\.policies\.\w+|out|resume|init|run)=(?!null$|['\"])(.+)",
    re.DOTALL,
)
_COLUMNS_OVERRIDE = re.compile(r"(\+*data\.columns\.\w+)=(?!null$)([^'\"]+)", re.DOTALL)


def register(arguments: Sequence[str]) -> None:
    """Offer the presets and the named tasks to Hydra.

    Each task takes a millisecond, so those of a large family are offered only if the `arguments` may ask for them.
    """
    _register_presets()
    words = set(re.findall(r"[\w-]+", " ".join(arguments)))
    for task in TASKS.values():
        if task.family not in _LARGE_FAMILIES or not words.isdisjoint({task.name, "glob", "--help", "-h"}):
            _register_task(task.name)


@functools.cache
def _register_presets() -> None:
    # Hydra would copy its whole store for each look into it, 65 times for --help. It copies what it hands out anyway.
    ConfigStore.__deepcopy__ = lambda itself, _: itself  # type: ignore[attr-defined]
    ConfigStore.instance().store(CUSTOM, {"task": CUSTOM}, group="task", package="_global_")
    OmegaConf.register_new_resolver("rlpipe_preset", _store_preset, replace=True)


@functools.cache
def _register_task(name: str) -> None:
    task = TASKS[name]
    node: dict[str, Any] = {"defaults": ["_self_", {"override /algo": task.algo}], "task": name}
    if task.env or task.envs:
        env = {"id": [spec.id for spec in task.envs]} if task.envs else asdict(cast(Any, task.env))
        env.pop("factory", None)
        node |= {"env": env, **{use: {"max_steps": task.step_limit} for use in ("eval", "online")}}
    ConfigStore.instance().store(name, node, group="task", package="_global_")


def _store_preset(algo: str, task: str) -> str:
    """Store the preset that Hydra is about to load, and return its name. Storing all of them would slow every start."""
    entries = _presets_for(algo, task)
    name, merged = "-".join(["entries", *entries]), OmegaConf.merge({}, *entries.values())
    ConfigStore.instance().store(name, merged, group="hydra/preset", package="_global_")  # --help does not list it
    return name


@functools.cache
def _presets() -> dict[str, Any]:
    return yaml.safe_load((CONFIG_FOLDER / "presets.yaml").read_bytes())


def _presets_for(algo: str, task: str) -> dict[str, Any]:
    """Return the entries that apply, in order, each under a name of its own."""
    return {
        f"{section}_{number}": changes
        for section, (algos, entries) in enumerate(_presets().items())
        if fnmatchcase(algo, algos)
        for number, (tasks, changes) in enumerate(entries.items())
        if fnmatchcase(task, tasks) or (task in TASKS and TASKS[task].family == tasks)
    }


def defaults(algo: str, task: str) -> dict[str, Any]:
    """Return the dotted settings that `algo` has on `task`, but for the task's environment. It is quick to repeat."""
    return dotted(_without_task(algo).model_dump()) | preset(algo, task)


def preset(algo: str, task: str) -> dict[str, Any]:
    """Return the dotted settings that the presets change."""
    return {key: value for changes in _presets_for(algo, task).values() for key, value in dotted(changes).items()}


def implied_task(arguments: Sequence[str]) -> list[str]:
    """Return `task=custom` for a command that names no task, but a table or the roles of its columns."""
    own = r"\+*data\.columns[.=](?!\w+=null$)|data\.path=.*\.[ct]sv\b"
    implied = any(re.match(own, each) for each in arguments) and not any(each.startswith("task=") for each in arguments)
    return [f"task={CUSTOM}"] * implied


@functools.cache
def _without_task(algo: str) -> Settings:
    return compose([f"task={CUSTOM}", f"algo={algo}"])


def quote_paths(arguments: Sequence[str], *, sweep: bool = False) -> list[str]:
    """Keep Hydra from reading accents, commas or brackets in a path or a column's name as its own syntax.

    In a `sweep`, commas separate the paths to read, unless the whole value names an existing path.
    """

    def quoted(argument: str) -> str:
        if match := _COLUMNS_OVERRIDE.fullmatch(argument):
            return f"{match[1]}={_quoted_columns(match[2], sweep=sweep)}"
        if not (match := _PATH_OVERRIDE.fullmatch(argument)) or _is_list(key := match[1], value := match[2]):
            return argument
        paths = (
            value.split(",")
            if sweep and key not in ("out", "env.instruction") and not os.path.lexists(value)
            else [value]
        )
        return f"{key}={','.join(map(_quoted, paths))}"

    return [quoted(argument) for argument in arguments]


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quoted_columns(value: str, *, sweep: bool) -> str:
    """Take `[a,b]` as a list. So is `a,b`, except in a sweep."""
    if sweep and value.startswith("[") and (lists := re.findall(r"\[(.*?)\](?:,(?=\[)|$)", value)):
        return ",".join(_quoted_columns(f"[{each}]", sweep=False) for each in lists)
    is_list = value[0] + value[-1] == "[]"
    names = [name.strip() for name in (value[1:-1] if is_list else value).split(",") if name.strip()]
    listed = ",".join(map(_quoted, names))
    return f"[{listed}]" if is_list or (len(names) > 1 and not sweep) else listed


def _is_list(key: str, value: str) -> bool:
    return key == "data.path" and value[0] + value[-1] == "[]" and not os.path.lexists(value)


def use_config_dir(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Take `--config-dir DIR` out of the arguments. Return the others, and the override that makes Hydra look there.

    Modules in DIR can be imported from now on, so that an algorithm's file can stand beside its yaml.
    """
    others = [
        part for each in arguments for part in (each.split("=", 1) if each.startswith("--config-dir=") else [each])
    ]
    if (place := next((place for place, each in enumerate(others) if each in ("--config-dir", "-cd")), None)) is None:
        return others, []
    given = others[place + 1 : place + 2]
    del others[place : place + 2]
    if not given or not (folder := Path(given[0]).expanduser().absolute()).is_dir():
        raise RlpipeError(f"--config-dir {''.join(given)}: no such folder")
    sys.path += [str(folder)] * (str(folder) not in sys.path)
    return others, [f"{_SEARCH_PATH}[{_quoted(f'file://{folder}')}]"]


def require_readable_numbers(overrides: Sequence[str]) -> None:
    for override in overrides:
        if re.search(r"[=,\[:][-+]?\d{400}", override):  # Python refuses to read thousands of digits
            raise RlpipeError(f"{override.partition('=')[0]} has a number that is too large")


def parse(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the value of each overridden key."""
    require_readable_numbers(overrides)
    with _short_errors():
        return {item.key_or_group: item.value() for item in OverridesParser.create().parse_overrides(list(overrides))}


def swept(arguments: Sequence[str]) -> set[str]:
    """Return the keys to which a command line gives several values."""
    with _short_errors():
        overrides = OverridesParser.create().parse_overrides([each for each in arguments if re.match(r"[^-].*=", each)])
    return {override.key_or_group for override in overrides if override.is_sweep_override()}


def compose(overrides: Sequence[str]) -> Settings:
    """Return the defaults of the task and the algorithm, with `overrides` applied."""
    with _COMPOSING:
        register(overrides)
        # The caller may be a Hydra application itself.
        outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            with _short_errors(overrides), hydra.initialize_config_dir(str(CONFIG_FOLDER), version_base="1.3"):
                config = hydra.compose("train", list(overrides), return_hydra_config=True)
        finally:
            GlobalHydra.instance().hydra = outer
    return settings_of(config, config.hydra.runtime.choices.algo)


def settings_of(config: DictConfig, algo_name: str) -> Settings:
    with _short_errors():
        values = _plain(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    values["data"]["reader_version"] = READER_VERSION
    return validated(values | {"algo_name": algo_name})


def explain(error: Exception, overrides: Sequence[str]) -> RlpipeError:
    """Shorten an error of Hydra's. Where it found no such task, algorithm or key, name the nearest."""
    text = str(error)
    if isinstance(error, OverrideParseException):
        return RlpipeError(
            f"cannot read {error.override!r}. Write KEY=VALUE, and put odd values in quotes: \"KEY='a,b'\""
        )
    if missing := re.search(r"Could not find '(task|algo)/(.*)'", text):
        if missing[1] == "task":
            return RlpipeError(unknown_name("task", missing[2], [*TASKS, CUSTOM]))
        own = f". For one of your own, give --config-dir DIR, where DIR holds algo/{missing[2]}.yaml"
        return RlpipeError(unknown_name("algorithm", missing[2], ALGORITHMS) + own)
    if "submitit_" in text:
        import_extra("hydra_plugins.hydra_submitit_launcher", "slurm")
    if missing := re.match(r"Could not override '([\w.]+)'", text):
        others = [override for override in overrides if override.startswith(("task=", "algo=", _SEARCH_PATH))]
        known = list(dotted(compose(others).model_dump(exclude={"algo_name"})))
        known = [key for key in known if not matches(key, RECORDED_ONLY)]
        hint = f". To add it, write +{missing[1]}=VALUE" if missing[1].startswith(_OPEN_SECTIONS) else ""
        return RlpipeError(unknown_name("setting", missing[1], known) + hint)
    return RlpipeError(text.partition("\nSee https")[0].partition("\nConfig search path")[0].strip())


@contextmanager
def _short_errors(overrides: Sequence[str] = ()) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise explain(error, overrides) from error


def _plain(config: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
