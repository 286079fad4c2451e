"""Read RLDS in which an episode's last step holds a real action and reward, whatever the values suggest."""

from functools import partial

from rlpipe.formats import rlds
from rlpipe.formats.reader import Rank

TITLE, OPTIONS, matches, root_of = rlds.TITLE, rlds.OPTIONS, rlds.matches, rlds.root_of
RANK = Rank.FALLBACK  # so only `format=` chooses it

parts = partial(rlds.parts, final_action=True)
read = partial(rlds.read, final_action=True)
