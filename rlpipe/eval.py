"""The command `python -m rlpipe.eval`."""

from rlpipe.cli.eval import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
