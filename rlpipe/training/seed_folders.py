"""A group of seeds is a folder of ordinary run folders, `seed-N/`."""

from pathlib import Path

from rlpipe.errors import RlpipeError


def seed_folder(group: Path, seed: int) -> Path:
    return group / f"seed-{seed}"


def seed_folders(group: Path) -> list[Path]:
    """Return the seeds' run folders in order, or none if `group` is a run itself."""
    if (group / "config.yaml").exists():
        return []
    numbers = (config.parent.name.removeprefix("seed-") for config in group.glob("seed-*/config.yaml"))
    return [group / f"seed-{number}" for number in sorted(filter(str.isdecimal, numbers), key=int)]


def require_one_run(folder: Path) -> None:
    if seeds := seed_folders(folder):
        raise RlpipeError(f"{folder} holds a group of seeds. Name one of them, such as {seeds[0]}")
