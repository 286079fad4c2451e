"""The command `python -m rlpipe.export`."""

from rlpipe.cli.export import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
