"""Record episodes: those of a trained policy, or scripted demonstrations.

usage: rlpipe collect run=FOLDER out=FILE.hdf5 [episodes=50] [seed=0] [checkpoint=last|best|STEP]
                      [epsilon=0] [max_steps=N] [env.id=NAME] [device=auto|cpu|cuda|mps] [amp=false|true]

The file has D4RL's layout. The policy acts greedily, except for a share `epsilon` of random actions. For an
algorithm or an encoder of your own, repeat algo._target_=CLASS or encoder.name=CLASS.

usage: rlpipe collect task=aloha_sim_transfer_cube_scripted|aloha_sim_insertion_scripted|metaworld-NAME out=FOLDER
                      [episodes=50] [seed=0] ['cameras=[top]'] ['image_size=[480,640]']

The folder has ALOHA's layout, and only successes are kept. The objects' poses are always stored. With 'cameras=[]'
nothing is rendered, which is much faster. To continue a collection that was stopped, repeat its command.
metaworld-mt10 and metaworld-mt50 record that many episodes of each of their tasks.

usage: rlpipe collect task=pointmaze-medium-navigate-v0|cube-single-play-v0|... out=FILE.npz [episodes=N] [seed=0]

The file has OGBench's layout, and FILE-val.npz gets a tenth as many episodes.
"""

import sys
from statistics import fmean

from rlpipe.cli.common import as_command
from rlpipe.errors import RlpipeError
from rlpipe.files import stoppable
from rlpipe.imports import import_torchrl


def main() -> None:
    if {"-h", "--help"}.intersection(sys.argv):
        print(__doc__)
        return
    with as_command():
        if len({"run", "task"} & {word.lstrip("+").partition("=")[0] for word in sys.argv[1:]}) != 1:
            raise RlpipeError("give either run=FOLDER, to record its policy, or task=NAME, to record its script")
        import_torchrl()
        from rlpipe.config import compose
        from rlpipe.runs.collect import record
        from rlpipe.runs.demonstrations import demonstrate
        from rlpipe.runs.ogbench_data import collect_ogbench
        from rlpipe.tasks import TASKS

        overrides = compose.parse(compose.quote_paths(compose.use_config_dir(sys.argv[1:])[0]))
        with stoppable():
            if "run" in overrides:
                settings, episodes = record(overrides)
                returns, lengths = zip(*episodes, strict=True)
                found = f"{sum(lengths):,} rows, mean return {fmean(returns):.1f}"
                print(f"Recorded {settings.episodes} episodes ({found}) into {settings.out}")
            elif (task := TASKS.get(str(overrides["task"]))) and task.is_ogbench:
                for path, count in collect_ogbench(overrides).items():
                    print(f"Recorded {count:,} episodes into {path}")
            else:
                script, count, tries = demonstrate(overrides)
                print(f"Recorded {count} successful episodes of {tries} tries into {script.out}")
