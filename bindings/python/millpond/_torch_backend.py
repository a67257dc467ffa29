"""Edits the `backend:` key of PyTorch's allocator settings in the environment.

PyTorch selects its allocator by that key when it is imported. At its first CUDA call it reads the
key again, and asserts that the value equals the name of the current allocator.
"""

import functools
import os
import re
from types import ModuleType

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_BACKEND_SETTING = re.compile(r"\s*backend\s*:")


def remove_backend_setting() -> None:
    for variable in _VARIABLES:
        settings = os.environ.get(variable, "").split(",")
        other_settings = [setting for setting in settings if not _BACKEND_SETTING.match(setting)]
        if not other_settings:
            del os.environ[variable]
        elif other_settings != settings:
            os.environ[variable] = ",".join(other_settings)


def select_async_backend() -> None:
    """Takes effect if PyTorch is imported next."""
    remove_backend_setting()
    # PyTorch reads only the first variable that is set, and earlier releases know only the first.
    for variable in _VARIABLES:
        if variable in os.environ or variable == _VARIABLES[0]:
            settings = (os.environ.get(variable), "backend:cudaMallocAsync")
            os.environ[variable] = ",".join(filter(None, settings))


@functools.cache
def ignore_backend_setting(torch: ModuleType) -> None:
    """Removes the key now, and again at initialization, since a script may set it in between."""
    initialize_cuda = torch._C._cuda_init

    def initialize_without_backend_setting() -> None:
        remove_backend_setting()
        initialize_cuda()

    remove_backend_setting()
    torch._C._cuda_init = initialize_without_backend_setting
