"""The kvserver command. "python -m pinion" runs it too, where pip's folder of commands is not on PATH."""

import os
import signal
import sys
from typing import NoReturn

from . import get_prefix


def main() -> NoReturn:
    """Replace this process by the kvserver in the package, so that it gets the signals and gives the exit status."""
    # Python ignores these two, and a program that it starts would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    program = str(get_prefix() / "bin/kvserver")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
