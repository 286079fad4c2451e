"""The command `python -m rlpipe.convert`."""

from rlpipe.cli.convert import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
