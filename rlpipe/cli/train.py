"""Train a policy: `python -m rlpipe.train task=walker2d-medium-replay-v2`."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import rlpipe
from rlpipe.cli.common import as_command, exit_on_mistake, showing_messages
from rlpipe.config import compose
from rlpipe.errors import RlpipeError
from rlpipe.imports import import_torchrl
from rlpipe.tasks import TASKS
from rlpipe.training.launcher import is_main_process

log = logging.getLogger("rlpipe")


def _job(composed: DictConfig, swept: set[str]) -> None:
    import_torchrl()  # here, so that --help and a mistyped setting do not wait for it
    from rlpipe.runs.context import FitArguments
    from rlpipe.runs.fit import train
    from rlpipe.runs.sweeps import run_job

    job = HydraConfig.get()
    typed = cast(list[str], OmegaConf.to_container(job.overrides.task))  # with interpolations left as they are
    if job.mode != RunMode.MULTIRUN:
        with exit_on_mistake():  # before Hydra adds its own report
            if job.runtime.choices["hydra/launcher"] == "slurm":
                raise RlpipeError("hydra/launcher=slurm submits sweeps. Add -m, also for a single run")
            settings = compose.settings_of(composed, job.runtime.choices["algo"])
            _report(train(settings, FitArguments(compose.parse(typed))))
        return
    # Hydra goes on with the other jobs, and raises this one's error at the end.
    try:
        settings = compose.settings_of(composed, job.runtime.choices["algo"])
        with showing_messages():  # a launcher may have sent the job to another process
            _report(run_job(settings, compose.parse(typed), Path(job.sweep.dir), swept))
        return
    except (RlpipeError, OSError) as error:
        message = f"job {job.job.num} ({' '.join(typed)}): {error}"
        log.error("Failed: %s", message)
    raise RlpipeError(message)  # a new one, since the first holds on to the job's data


def _report(result: dict[str, Any]) -> None:
    if not is_main_process():
        return
    for summary in result.get("runs", [result]):
        _report_run(summary, f", seed {summary['seed']}" if "runs" in result else "")
    if failed := result.get("failed"):
        raise RlpipeError("\n".join(f"seed {seed} failed: {error}" for seed, error in failed.items()))


def _report_run(summary: dict[str, Any], seed: str) -> None:
    from rlpipe.training.hooks.evaluation import describe_results
    from rlpipe.training.hooks.validation import describe_validation

    score = describe_results(summary["eval"]) if summary["eval"]["episodes"] else "no score"
    if "validation" in summary:
        score += f"; {describe_validation(summary['validation'])}"
    published = (task := TASKS.get(summary["task"])) and (task.urls or task.hub_id)
    unofficial = summary["dataset"]["rows"] and not summary["dataset"]["official"]
    data = " (data not verified as the official file)" if published and unofficial else ""
    online = f" and {summary['online']['env_steps']:,} environment steps" if "online" in summary else ""
    subject = (
        summary["env"] if summary["task"] == compose.CUSTOM and not summary["dataset"]["rows"] else summary["task"]
    )
    print(f"{summary['algo']} on {subject}{data}{seed}, {summary['steps']:,} updates{online}: {score}")
    if "data_score" in summary:
        print(f"The episodes in the data have a normalized score of {summary['data_score']:.1f} on average.")
    rate = summary["updates_per_second"]
    print(f"{rate:.{0 if rate >= 10 else 2}f} updates/s. The run is in {summary['out']}")


def _without_zero_gpus(words: list[str]) -> list[str]:
    """Leave a count of 0 GPUs out of a Slurm job, since `sbatch` refuses it on a cluster that has none."""
    if "hydra/launcher=submitit_local" in words:
        return words
    return [re.sub(r"^(\+*hydra\.launcher\.gpus_per_(?:node|task))=0+$", r"\1=null", each) for each in words]


def main() -> None:
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"}.intersection(sys.argv))
    with as_command():
        arguments, search_path = compose.use_config_dir(sys.argv[1:])
        arguments = compose.quote_paths(arguments, sweep=sweep)
        compose.require_readable_numbers(arguments)
        if any(argument.startswith("resume=") and argument != "resume=null" for argument in arguments):
            _report(rlpipe.fit(*arguments))  # its settings come from the folder, not from Hydra
            return
        # A sweep's `out` holds all its runs, unless it is made to differ from job to job.
        words = [
            f"hydra.sweep.dir={each[4:]}" if sweep and each.startswith("out='") and "${" not in each else each
            for each in arguments
        ]
        words = _without_zero_gpus(words)
        # Hydra reads its overrides only where they stand together.
        place = next((place for place, each in enumerate(words) if "=" in each and each[0] != "-"), 0)
        sys.argv[1:] = [*words[:place], *search_path, *compose.implied_task(arguments), *words[place:]]
        compose.register(sys.argv)
        os.environ["HYDRA_FULL_ERROR"] = "1"  # have Hydra raise its errors, not print them
        swept = compose.swept(arguments) if sweep else set()
        try:
            hydra.main(str(compose.CONFIG_FOLDER), "train", version_base="1.3")(
                lambda composed: _job(composed, swept)
            )()
        except (HydraException, OmegaConfBaseException) as error:
            raise compose.explain(error, [*search_path, *arguments]) from error
