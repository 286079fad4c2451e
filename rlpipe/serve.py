"""The command `python -m rlpipe.serve`."""

from rlpipe.cli.serve import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
