"""The `lanecheck` command, whose executable is in the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.environ.setdefault("LANECHECK_PYTHON", sys.executable)  # the interpreter that converts .pt files
    os.execv(Path(__file__).parent / "bin" / "lanecheck", ["lanecheck", *sys.argv[1:]])


if __name__ == "__main__":
    main()
