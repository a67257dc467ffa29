"""Prints the path of the PyTorch baseline's module, or fails and prints the cause.

The `millpond` command runs this with a Python in which Millpond may not be installed.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def main() -> int:
    # If nothing is printed, the command asks for another interpreter.
    if sys.hexversion < 0x030A0000 or importlib.util.find_spec("torch") is None:
        return 1
    # Adding the directory to sys.path would also expose its other packages.
    search_path = [str(Path(__file__).resolve().parents[2])]
    spec = importlib.machinery.PathFinder.find_spec("millpond", search_path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules["millpond"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    baseline = importlib.import_module("millpond._torch_baseline")
    try:
        print(baseline.build_baseline(is_emulated="--emulated" in sys.argv))
    except package.MillpondError as error:
        print(str(error).removesuffix("."))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
