"""The command `python -m rlpipe.audit`."""

from rlpipe.cli.audit import main as _main

__all__: list[str] = []

if __name__ == "__main__":
    _main()
