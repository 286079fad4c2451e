"""The command `python -m rlpipe.collect`."""

from rlpipe.cli.collect import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
