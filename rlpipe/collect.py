"""Record scripted demonstrations in ALOHA's layout, keeping the successes.

usage: python -m rlpipe.collect task=aloha_sim_transfer_cube_scripted|aloha_sim_insertion_scripted out=FOLDER
                                [episodes=50] [seed=0] ['cameras=[top]'] ['image_size=[480,640]']

The objects' poses are always stored. With 'cameras=[]' nothing is rendered, which is much faster.
"""

import sys

from rlpipe.experiments import config
from rlpipe.experiments.collecting import collect
from rlpipe.experiments.command import as_command

__all__: list[str] = []


def _main() -> None:
    if {"-h", "--help"}.intersection(sys.argv):
        print(__doc__)
        return
    with as_command():
        request, tries = collect(config.parse(config.quote_paths(sys.argv[1:])))
        print(f"Recorded {request.episodes} successful episodes of {tries} tries into {request.out}")


if __name__ == "__main__":
    _main()
