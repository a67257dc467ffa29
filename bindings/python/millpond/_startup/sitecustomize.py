"""Installs Millpond when a framework is imported. `millpond run` puts this on PYTHONPATH.

It must also run on Python versions older than the package supports.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_PACKAGE = Path(__file__).resolve().parents[1]
_FRAMEWORKS_WITH_ADAPTERS = ("torch", "cupy")
_IS_PYTHON_SUPPORTED = sys.hexversion >= 0x030A0000


def _install_adapter(framework: ModuleType) -> None:
    # A CPU-only build has no allocator to replace.
    if framework.__name__ == "torch" and framework.version.cuda is None:
        return
    if _IS_PYTHON_SUPPORTED:
        adapter = importlib.import_module("millpond." + framework.__name__)
        getattr(adapter, "_install_on_import", adapter.install)()
    else:
        sys.stderr.write(
            "millpond: "
            + framework.__name__
            + " uses its own allocator: Python 3.10 is required.\n"
        )


class _AdapterFinder:
    is_searching = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        # Import the package of `millpond run`, so that the process loads one copy of the library.
        if name == "millpond":
            return importlib.machinery.PathFinder.find_spec(name, [str(_PACKAGE.parent)])
        if name not in _FRAMEWORKS_WITH_ADAPTERS or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            if module.__name__ == name == "torch" and _IS_PYTHON_SUPPORTED:
                importlib.import_module("millpond.torch")._select_backend()
            execute(module)
            if module.__name__ == name:
                _install_adapter(module)

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    other_paths = [entry for entry in sys.path if not Path(entry, "../_torch_layer.py").exists()]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", other_paths)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _print_summary_if_interrupted() -> None:
    # After a KeyboardInterrupt Python kills itself with SIGINT, and no C destructor runs.
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return
    import contextlib
    import ctypes

    with contextlib.suppress(OSError):  # The process has not used CUDA.
        ctypes.CDLL("libmillpond_interposer.so", os.RTLD_NOLOAD).MillpondPrintExitMessages()


if "MILLPOND_SUMMARY" in os.environ:
    atexit.register(_print_summary_if_interrupted)
sys.meta_path.insert(0, _AdapterFinder())
_run_shadowed_sitecustomize()
