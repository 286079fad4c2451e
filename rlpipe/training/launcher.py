"""What `torchrun` tells a process about itself. Reading it needs no PyTorch."""

import os


def launched_rank() -> tuple[int, int, int]:
    """Return the rank, the world size and the local rank. Without a launcher, a process is rank 0 of 1."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return 0, 1, 0
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_RANK", 0))


def is_main_process() -> bool:
    return launched_rank()[0] == 0
