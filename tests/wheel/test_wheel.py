"""The wheel that `./dev wheel` builds, and a build from a git URL, under Python 3.10."""

import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MANYLINUX = ROOT / "build/manylinux"
TOOLCHAIN = MANYLINUX / "toolchain/bin"


def run_command(*command, **variables):
    result = subprocess.run(
        command, cwd="/", env=os.environ | variables, capture_output=True, text=True, timeout=1800
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "Millpond emulator:" not in output
    assert "./dev" not in output
    return output


@pytest.fixture(scope="module")
def wheel():
    (path,) = ROOT.glob("build/dist/millpond-*-py3-none-manylinux_2_28_x86_64.whl")
    return path


@pytest.fixture(scope="module", params=["manylinux", "git"])
def venv(request, wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    run_command(TOOLCHAIN / "python3.10", "-m", "venv", directory)
    source = wheel if request.param == "manylinux" else f"git+file://{ROOT}"
    pip = directory / "bin/pip"
    run_command(pip, "install", "-q", source, CMAKE_ARGS="-DCMAKE_CXX_FLAGS_RELEASE=-O0")
    (directory / "lib/python3.10/site-packages/torch.pth").write_text(f"{MANYLINUX}/torch\n")
    return directory


@pytest.fixture(scope="module", autouse=True)
def _set_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MILLPOND_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def test_manylinux_wheel_passes_auditwheel(wheel):
    output = " ".join(run_command(TOOLCHAIN / "auditwheel", "show", wheel).split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)_x86_64"', output)[1]) <= 28


def test_manylinux_wheel_has_licenses(wheel):
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    assert set(re.findall(r"dist-info/licenses/(\w+)/\w", names)) == {
        *("absl", "CLI11", "nlohmann_json", "libevent", "ZLIB", "cub"),
        *("nvidia_cuda_cccl", "nvidia_cuda_runtime", "nvidia_nvtx"),
    }
    assert "dist-info/licenses/LICENSE" in names


def test_manylinux_binaries_hide_their_dependencies(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    binaries = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    assert "libmillpond_interposer.so" in [path.name for path in binaries]
    assert not list(tmp_path.glob("*.libs/*"))
    for binary in binaries:
        symbols = run_command("nm", "-DC", binary)
        assert not re.findall(r".*(?:absl::|Absl| evhttp_| inflate).*", symbols), binary
        dynamic_section = run_command("readelf", "-d", binary)
        for search_path in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic_section):
            assert all(entry.startswith("$ORIGIN") for entry in search_path.split(":")), binary


def test_manylinux_wheel_runs_with_oldest_libstdcxx(wheel, tmp_path):
    run_command(TOOLCHAIN / "python", "-m", "pip", "install", "-q", "--target", tmp_path, wheel)
    command = tmp_path / "millpond/native/bin/millpond"
    variables = {"LD_LIBRARY_PATH": str(MANYLINUX / "runtime/lib")}
    assert "runtime/lib/libstdc++" in run_command("ldd", command, **variables)
    trace = ROOT / "bench/traces/resnet50-prefetch.csv"
    assert "cub" in run_command(command, "bench", trace, "--allocator", "cub", **variables)
    run_command(command, "report", trace, "-o", tmp_path / "report.html", **variables)


@pytest.mark.parametrize("backend", ["millpond", "cudaMallocAsync"])
def test_training_job(venv, backend):
    variables = {} if backend == "millpond" else {"MILLPOND_CACHE": "/dev/null/cache"}
    output = run_command(
        *(venv / "bin/millpond", "run", "--summary", "--emulate", "16GiB", "--"),
        *(venv / "bin/python", ROOT / "tests/frameworks/stacks/plain_training.py"),
        **variables,
    )
    assert f"backend {backend}\n" in output
    assert re.search(r"torch: \d+ allocations", output)


def test_bench_conv_compares_caching_allocators(venv):
    output = run_command(
        *(venv / "bin/millpond", "bench", "conv", "--json"),
        *("--network", "vgg16", "--workload", "fixed"),
    )
    results = json.loads(output.splitlines()[0])["results"]
    completed = {result["allocator"] for result in results if result["completed"]}
    assert completed == {"millpond", "cuda-malloc", "cub", "torch", "torch-expandable"}


def test_report_compares_caching_allocators(venv, tmp_path):
    trace = ROOT / "bench/traces/resnet50-prefetch.csv"
    page = tmp_path / "report.html"
    output = run_command(venv / "bin/millpond", "report", trace, "-o", page, "--json")
    results = json.loads(output.splitlines()[0])["results"]
    assert {"cub", "torch"} <= {result["allocator"] for result in results}
    assert "./dev" not in page.read_text()


@pytest.mark.parametrize("method", ["find_package", "pkg-config"])
def test_cpp_program_catches_exceptions(venv, method, tmp_path):
    script = "import millpond; print(millpond.get_install_prefix())"
    prefix = run_command(venv / "bin/python", "-c", script).strip()
    source, program = Path(__file__).with_name("consumer.cc"), tmp_path / "consumer"
    if method == "find_package":
        (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
find_package(millpond REQUIRED)
add_executable(consumer {source})
target_link_libraries(consumer PRIVATE millpond::millpond)
""")
        run_command("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
        run_command("cmake", "--build", tmp_path)
    else:
        flags = run_command(
            "pkg-config",
            "--cflags",
            "--libs",
            "millpond",
            PKG_CONFIG_PATH=f"{prefix}/lib/pkgconfig",
        )
        run_command("c++", source, "-o", program, *flags.split(), f"-Wl,-rpath,{prefix}/lib")
    output = run_command(program, LD_LIBRARY_PATH=f"{prefix}/lib/millpond/emulator")
    assert output == "requested 1.00 GiB\ncaught runtime_error\nuncaught 0\n"
