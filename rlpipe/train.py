"""Train a policy: `python -m rlpipe.train task=walker2d-medium-replay-v2`."""

import os
import sys
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from rlpipe.experiments import config
from rlpipe.experiments.command import as_command, exit_on_mistake
from rlpipe.experiments.fit import fit, run
from rlpipe.tasks import TASKS
from rlpipe.training.evaluation import describe_results
from rlpipe.training.validation import describe_validation

__all__: list[str] = []


@hydra.main(str(config.CONFIG_FOLDER), "train", version_base="1.3")
def _job(composed: DictConfig) -> None:
    with exit_on_mistake():  # before Hydra adds its own report
        _report(run(config.settings_of(composed, HydraConfig.get().runtime.choices["algo"])))


def _report(summary: dict[str, Any]) -> None:
    score = describe_results(summary["eval"]) if summary["eval"]["episodes"] else "no score"
    if "validation" in summary:
        score += f"; {describe_validation(summary['validation'])}"
    published = (task := TASKS.get(summary["task"])) and (task.urls or task.hub_id)
    unofficial = summary["dataset"]["rows"] and not summary["dataset"]["official"]
    data = " (data not verified as the official file)" if published and unofficial else ""
    online = f" and {summary['online']['env_steps']:,} environment steps" if "online" in summary else ""
    subject = summary["env"] if summary["task"] == config.CUSTOM and not summary["dataset"]["rows"] else summary["task"]
    print(f"{summary['algo']} on {subject}{data}, {summary['steps']:,} updates{online}: {score}")
    rate = summary["updates_per_second"]
    print(f"{rate:.{0 if rate >= 10 else 2}f} updates/s. The run is in {summary['out']}")


def _main() -> None:
    sys.argv[1:] = arguments = config.quote_paths(sys.argv[1:])
    with as_command():
        if any(argument.startswith("resume=") and argument != "resume=null" for argument in arguments):
            _report(fit(*arguments))  # its settings come from the folder, not from Hydra
            return
        config.register()
        os.environ["HYDRA_FULL_ERROR"] = "1"  # have Hydra raise its errors, not print them
        try:
            _job()
        except (HydraException, OmegaConfBaseException) as error:
            raise config.explain(error, arguments) from error


if __name__ == "__main__":
    _main()
