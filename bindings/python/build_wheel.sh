#!/usr/bin/env bash
# Builds the manylinux_2_28 wheel in build/dist, with conda-forge's compiler and no container.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly platform=manylinux_2_28_x86_64
readonly directory=$PWD/build/manylinux
readonly toolchain=$directory/toolchain

if [[ $(uname -m) != x86_64 ]] || ! command -v micromamba >/dev/null; then
  echo "Building the $platform wheel needs an x86_64 machine with micromamba on the PATH." >&2
  exit 1
fi

# The program, the framework and Millpond must share one C++ runtime, since exceptions and standard
# types cross libmillpond.so's interface. So, as in the manylinux images, libstdc++ is linked
# dynamically, and only the symbols that the platform's version lacks are linked statically.
create_toolchain() {
  micromamba create -qy -p "$toolchain" -c conda-forge gxx_linux-64=12 sysroot_linux-64=2.28 \
    python=3.10 pip
  micromamba create -qy -p "$directory/runtime" -c conda-forge --no-deps libstdcxx-ng=7
  # The compiler would add the toolchain's directory to the RPATH of every binary.
  sed -i 's/%{!static:-rpath [^}]*}//' "$toolchain"/lib/gcc/*/*/specs
  "$toolchain/bin/python" -m pip install -q auditwheel patchelf tomli cmake ninja
  mkdir -p "$directory/link"
  echo "INPUT(\"$directory/runtime/lib/libstdc++.so.6\" -l:libstdc++.a)" >"$directory/link/libstdc++.so"
}

[[ -e $directory/link/libstdc++.so ]] || create_toolchain
export PATH=$toolchain/bin:$PATH CC=x86_64-conda-linux-gnu-gcc CXX=x86_64-conda-linux-gnu-g++
export LDFLAGS="-L$directory/link -Wl,--exclude-libs,libstdc++.a"

# Without build isolation the headers keep their paths, so a second build is incremental.
python -c 'import tomli
print(*tomli.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' |
  python -m pip install -q -r /dev/stdin
rm -rf "$directory/unrepaired" build/dist
python -m pip wheel . --no-build-isolation -w "$directory/unrepaired" -Cbuild-dir="$directory/cmake" \
  -Ccmake.define.MILLPOND_USE_SYSTEM_LIBRARIES=OFF \
  -Ccmake.define.CUDAToolkit_ROOT="$toolchain/lib/python3.10/site-packages/nvidia/cu13"
auditwheel repair --plat $platform --only-plat -w build/dist "$directory"/unrepaired/*.whl
