"""Executes the `attnc` binary that is packaged with the library."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    command = Path(__file__).parent / "bin" / "attnc"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exec would inherit Python's SIG_IGN.
    os.execv(command, ["attnc", *sys.argv[1:]])


if __name__ == "__main__":
    main()
