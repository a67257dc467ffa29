"""The `millpond` command, which is a native program."""

import importlib.util
import os
import signal
import sys

from ._layout import PROGRAM


def main() -> None:
    # Python ignores these signals, and exec would preserve that disposition.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    # The PyTorch baseline is compiled with this interpreter, which may not be on the PATH.
    if sys.argv[1:2] != ["run"] and importlib.util.find_spec("torch") is not None:
        os.environ.setdefault("MILLPOND_PYTHON", sys.executable)
    os.execv(PROGRAM, ["millpond", *sys.argv[1:]])


if __name__ == "__main__":
    main()
