"""The command `python -m rlpipe.ope`."""

from rlpipe.cli.ope import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
