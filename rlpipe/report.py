"""The command `python -m rlpipe.report`."""

from rlpipe.cli.report import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
