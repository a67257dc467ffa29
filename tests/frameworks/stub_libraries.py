"""Builds the libraries that a framework loads besides the emulator's CUDA 13 libraries.

An older runtime and cuBLAS are compiled from the emulator's sources against that version's headers.
Other libraries' handle functions are no-ops. Any other function reports that it is not emulated,
and fails.
"""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
EMULATOR = ROOT / "bench/emulator"
LIBRARY = re.compile(
    r"lib(cudart|cublas|cublasLt|cudnn|cufft|curand|cusolver|cusparse|nv[rT]\w+)\.so\S*"
)
# TensorFlow loads these with dlopen.
DLOPENED_LIBRARIES = {
    "tensorflow": "cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusolver.so.11"
    " cusparse.so.12"
}
# PyTorch's wheels include the other libraries, which load without a GPU.
TORCH_LIBRARY = re.compile(r"lib(cudart|cublas|cublasLt)\.so\S*")
PACKAGE_DIRECTORIES = {
    "cupy": ["cupy", "cupy_backends"],
    "tensorflow": [],
    "jax": [],
    "numba": [],
    "rmm": [],
}


def get_output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def list_imports(package):
    """Returns the functions that the package's binaries import, by library name."""
    imports = {f"lib{name}": set() for name in DLOPENED_LIBRARIES.get(package.name, "").split()}
    pattern = TORCH_LIBRARY if package.name == "torch" else LIBRARY
    for directory in PACKAGE_DIRECTORIES.get(package.name, [package.name]):
        for binary in (package.parent / directory).rglob("*.so"):
            calls = re.findall(r" U (\w+)@*(\S*)", get_output("nm", "-Du", binary))
            for name in re.findall(r"NEEDED.*\[(.*)\]", get_output("readelf", "-d", binary)):
                if pattern.fullmatch(name):
                    imports.setdefault(name, set()).update(
                        call for call, version in calls if version == name
                    )
                if name.startswith("libcudart"):
                    # Driver and NCCL symbols are unversioned, so any library can define them.
                    imports[name].update(
                        call for call, _ in calls if re.match("cu[A-Z]|nccl", call)
                    )
    return imports


def generate_stub(call):
    body = f"MILLPOND_STUB({call})"
    if re.fullmatch(r"cu(solverDn|dnn)(Create|SetStream|Destroy)", call):
        body = f'extern "C" int {call}() {{ return 0; }}'
    return f"#pragma weak {call}\n{body}\n"


def build_for_package(package, build_directory, directory):
    emulator_directory = build_directory / "lib/millpond/emulator"
    driver_symbols = set(
        get_output("nm", "-D", "--defined-only", emulator_directory / "libcuda.so.1").split()
    )
    for name, calls in list_imports(package).items():
        if (emulator_directory / name).exists():
            continue
        sources, cuda = [], "cuda12"
        if name.startswith("libcudart"):
            sources = [file for file in EMULATOR.glob("runtime_*.cc") if "stubs" not in file.name]
            cuda = "cuda" + name.split(".")[2]
        elif name.startswith("libcublas"):
            sources = [EMULATOR / ("cublas_lt.cc" if "Lt" in name else "cublas.cc")]
        stubs = "".join(map(generate_stub, calls - driver_symbols))
        (directory / "stubs.cc").write_text(
            f'#include "bench/emulator/stubs.h"\nconstexpr int kNotSupported = 801;\n{stubs}'
        )
        (directory / "versions").write_text(f"{name} {{ global: cu*; __cu*; n[cv]*; local: *; }};")
        headers = [
            f"-I{path}" for path in (build_directory / "wheels" / cuda).glob("nvidia/*/include")
        ]
        get_output(
            *("g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{ROOT}", *headers, *sources),
            *(directory / "stubs.cc", emulator_directory / "libcuda.so.1", "-o", directory / name),
            f"-Wl,-soname,{name},--version-script={directory / 'versions'},-Bsymbolic",
        )
    return directory
