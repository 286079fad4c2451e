"""The command `python -m rlpipe.train`."""

from rlpipe.cli.train import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
