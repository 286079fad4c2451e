"""Record episodes: those of a trained policy, or scripted demonstrations.

usage: python -m rlpipe.collect run=FOLDER out=FILE.hdf5 [episodes=50] [seed=0] [checkpoint=last|best|STEP]
                                [epsilon=0] [max_steps=N] [env.id=NAME] [device=auto|cpu|cuda] [amp=false|true]

The file has D4RL's layout. The policy acts greedily, except for a share `epsilon` of random actions.

usage: python -m rlpipe.collect task=aloha_sim_transfer_cube_scripted|aloha_sim_insertion_scripted out=FOLDER
                                [episodes=50] [seed=0] ['cameras=[top]'] ['image_size=[480,640]']

The folder has ALOHA's layout, and only successes are kept. The objects' poses are always stored. With 'cameras=[]'
nothing is rendered, which is much faster.
"""

import sys
from statistics import fmean

from rlpipe.cli.common import as_command
from rlpipe.config import compose
from rlpipe.errors import RlpipeError
from rlpipe.runs.collect import record
from rlpipe.runs.demonstrations import demonstrate


def main() -> None:
    if {"-h", "--help"}.intersection(sys.argv):
        print(__doc__)
        return
    with as_command():
        overrides = compose.parse(compose.quote_paths(sys.argv[1:]))
        if ("run" in overrides) == ("task" in overrides):
            raise RlpipeError("give either run=FOLDER, to record its policy, or task=NAME, to record its script")
        if "run" in overrides:
            request, episodes = record(overrides)
            returns, lengths = zip(*episodes, strict=True)
            found = f"{sum(lengths):,} rows, mean return {fmean(returns):.1f}"
            print(f"Recorded {request.episodes} episodes ({found}) into {request.out}")
        else:
            script, tries = demonstrate(overrides)
            print(f"Recorded {script.episodes} successful episodes of {tries} tries into {script.out}")
