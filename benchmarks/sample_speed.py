"""`buffer.sample()` against TorchRL's buffer and `SliceSampler`, on the same made rows and with the same keys."""

import argparse

from made_data import made_data
from rounds import Loop, compare
from torchrl.data import SliceSampler, TensorDictReplayBuffer, TensorStorage

import rlpipe

ROWS, WINDOWS, LENGTH = 256, 64, 20


def sampling(buffer: TensorDictReplayBuffer) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            buffer.sample()

    return loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()

    rows, windows = {}, {}
    for millions in (1, 10):
        data = made_data(millions * 10**6)
        own = rlpipe.load(data, ROWS)
        storage = TensorStorage(everything := own[:])
        if millions == 1:
            stock = TensorDictReplayBuffer(storage=storage, batch_size=ROWS)
            rows = {"TensorDictReplayBuffer": sampling(stock), "rlpipe": sampling(own)}
        sampler = SliceSampler(slice_len=LENGTH, traj_key="episode", cache_values=True)
        slices = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=WINDOWS * LENGTH)
        offsets = dict.fromkeys(everything.keys(), range(LENGTH))
        windows[f"SliceSampler, cached, {millions}M rows"] = sampling(slices)
        windows[f"rlpipe, {millions}M rows"] = sampling(rlpipe.load(data, WINDOWS, windows=offsets))
    compare(f"Batches of {ROWS} rows per second", rows, rounds=args.rounds, count=500)
    compare(f"Batches of {WINDOWS} windows of {LENGTH} per second", windows, rounds=args.rounds, count=200)


if __name__ == "__main__":
    main()
