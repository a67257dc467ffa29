"""Compiles C++ sources against the installed PyTorch, and caches the shared library."""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ._native import LIBRARY_FILE, MillpondError

# c10::Error(SourceLocation, std::string), with the std::string that predates C++11.
_OLD_ABI_SYMBOL = b"_ZN3c105ErrorC1ENS_14SourceLocationESs"
_COMPILER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH")
_TRANSIENT_FAILURE = re.compile(
    "signal terminated program|terminated with signal|unable to execute command|out of memory|"
    "Cannot allocate memory|memory exhausted|No space left|quota exceeded|temporarily unavailable"
)


class Extension(NamedTuple):
    name: str
    source_directory: Path
    link_flags: tuple[str, ...]


class TorchBuild(NamedTuple):
    root: Path
    version: str
    git_version: str
    cuda_version: str | None

    def get_release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    def get_cuda_major(self) -> str:
        return str(self.cuda_version).partition(".")[0]


def find_torch_build() -> TorchBuild:
    """Does not import PyTorch, which selects its allocator on import."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise MillpondError("PyTorch is needed: pip install torch.")
    root = Path(spec.origin).parent
    try:
        values = runpy.run_path(str(root / "version.py"))
    except OSError as error:
        raise MillpondError(f"Cannot read the version of PyTorch. ({error})") from error
    return TorchBuild(root, values["__version__"], values["git_version"], values["cuda"])


def find_cuda_torch_build() -> TorchBuild:
    build = find_torch_build()
    if build.cuda_version is None:
        raise MillpondError(
            f"PyTorch {build.version} was built without CUDA. Install a CUDA build."
        )
    return build


def _find_cuda_headers(major: str) -> list[Path]:
    """Searches NVIDIA's wheels, Triton's wheel and CUDA toolkits for the required headers."""
    directories = []
    for package, parts in (
        ("nvidia", (f"cu{major}/include", "cuda_runtime/include", "cuda_nvcc/include")),
        ("triton", ("backends/nvidia/include",)),
    ):
        spec = importlib.util.find_spec(package)
        roots = spec.submodule_search_locations if spec else None
        directories += [Path(root, part) for root in roots or () for part in parts]
    for root in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        directories += [Path(root, "include")] if root else []
    directories += [*Path(sys.prefix).glob("targets/*/include"), Path("/usr/include")]

    include_directories = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        directory = next(
            (directory for directory in directories if (directory / header).exists()), None
        )
        if directory is None:
            raise MillpondError(
                f"Millpond compiles against CUDA's headers, and cannot find {header}. Set "
                "CUDA_HOME, or run: pip install nvidia-cuda-runtime nvidia-cuda-crt"
            )
        include_directories.append(directory)
    return include_directories


def get_compile_command(extension: Extension, output: Path) -> list[str]:
    """Returns a command that compiles stdin into a library linked to PyTorch and Millpond."""
    build = find_torch_build()
    compiler, *compiler_flags = shlex.split(os.environ.get("CXX") or "c++")
    compiler_path = shutil.which(compiler)
    if compiler_path is None:
        raise MillpondError(
            f"Millpond compiles a small {extension.name} for each version of PyTorch, and found no "
            f"C++ compiler named {compiler}. Install g++ 11 or later, or set CXX."
        )
    root = build.root
    headers = [root / "include", *_find_cuda_headers(build.get_cuda_major())]
    uses_cxx11_abi = _OLD_ABI_SYMBOL not in _read_c10_library(build)
    return [
        *(compiler_path, *compiler_flags),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={uses_cxx11_abi:d}",
        f"-I{extension.source_directory}",
        # Passing /usr/include with -isystem would break the compiler's #include_next order.
        *(f"-isystem{directory}" for directory in headers if directory != Path("/usr/include")),
        *("-x", "c++", "-", "-x", "none", "-o", str(output)),
        *(f"-L{root / 'lib'}", "-lc10_cuda", "-lc10", *extension.link_flags, str(LIBRARY_FILE)),
    ]


def _read_c10_library(build: TorchBuild) -> bytes:
    try:
        return (build.root / "lib/libc10.so").read_bytes()
    except OSError as error:
        raise MillpondError(f"Cannot read PyTorch's libc10.so. ({error})") from error


def _get_cache_directory() -> Path:
    if directory := os.environ.get("MILLPOND_CACHE"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "millpond")


def build_extension(extension: Extension, build: TorchBuild, *, retry_failure: bool) -> Path:
    """Returns the library's path. Among concurrent processes, one compiles and the others wait.

    Unless `retry_failure` is true, a compilation that has failed with the same compiler and
    arguments raises its recorded error at once.
    """
    # The library links against the SONAME in LIBRARY_FILE.
    identity = (build.git_version, build.cuda_version, os.uname().machine, LIBRARY_FILE.name)
    digest = hashlib.sha256(repr((identity, extension.link_flags)).encode())
    for file in (Path(__file__), *sorted(extension.source_directory.rglob("*.*"))):
        digest.update(file.read_bytes())
    file_name = f"torch-{build.version}-{extension.name}-{digest.hexdigest()[:16]}.so"
    try:
        library = _get_cache_directory().absolute() / file_name
        if library.exists():
            return library
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = library.with_suffix(".lock").open("w")
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home directory.
        raise MillpondError(f"Set MILLPOND_CACHE to a writable directory. ({error})") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile_extension(extension, build, library, retry_failure)
        except OSError as error:
            raise MillpondError(f"Cannot compile {library}. ({error})") from error
    return library


def _get_failure_log_path(extension: Extension, library: Path) -> Path:
    """The path changes with the compiler, its arguments and its search paths."""
    command = get_compile_command(extension, library)
    compiler_status = Path(command[0]).stat()
    variables = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    key = repr((command, compiler_status.st_size, compiler_status.st_mtime_ns, variables))
    return library.with_suffix(f".{hashlib.sha256(key.encode()).hexdigest()[:8]}.failed")


def _compile_extension(
    extension: Extension, build: TorchBuild, library: Path, retry_failure: bool
) -> None:
    failure_message = (
        f"Millpond's {extension.name} does not compile against PyTorch {build.version}. "
        "It needs g++ 11 or later (set CXX). If PyTorch is newer than Millpond, upgrade "
        "Millpond or install an earlier PyTorch."
    )
    failure_log = _get_failure_log_path(extension, library)
    if failure_log.exists() and not retry_failure:
        raise MillpondError(
            f"{failure_message} The errors are in {failure_log}; delete it to retry."
        )
    partial = library.with_suffix(f".{os.uname().nodename}.partial")
    print(
        f"millpond: compiling its {extension.name} for PyTorch {build.version}, once.",
        file=sys.stderr,
    )
    # Use one translation unit, so that PyTorch's headers are parsed once.
    sources = sorted(extension.source_directory.rglob("*.cc"))
    result = subprocess.run(
        get_compile_command(extension, partial),
        input="".join(
            f'#include "{file.relative_to(extension.source_directory)}"\n' for file in sources
        ),
        env=os.environ | {"LC_ALL": "C"},  # _TRANSIENT_FAILURE matches English messages.
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode == 0:
        partial.replace(library)
        return
    if result.returncode > 0 and not _TRANSIENT_FAILURE.search(result.stderr):
        with contextlib.suppress(OSError):
            failure_log.write_text(result.stderr, errors="replace")
    raise MillpondError(f"{result.stderr[-3000:]}\n{failure_message}")
