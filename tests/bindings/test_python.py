"""The Python package, as pip installs it, and `millpond run`. Does not require PyTorch."""

import signal
import sys
import zipfile

import pytest
from programs import BUILD, ROOT, run

MILLPOND = BUILD / "bin/millpond"


def run_emulated(script, *flags, device_memory="1GiB", **environment):
    script = "import millpond\nMiB = 2**20\n" + script
    return run(
        MILLPOND,
        "run",
        "--emulate",
        device_memory,
        *flags,
        "--",
        sys.executable,
        "-c",
        script,
        **environment,
    )


def test_wheel_built_from_git_url_runs_outside_the_checkout(tmp_path):
    # Commit the working tree, since pip builds only committed files.
    git = ["git", f"--git-dir={tmp_path}/source/.git", f"--work-tree={ROOT}"]
    run("git", "init", "-q", tmp_path / "source")
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "Tree")
    venv = tmp_path / "a venv"
    run(sys.executable, "-m", "venv", venv)
    run(
        venv / "bin/pip",
        "wheel",
        "-q",
        "-w",
        tmp_path,
        f"git+file://{tmp_path}/source",
        CMAKE_ARGS="-DCMAKE_CXX_FLAGS_RELEASE=-O0",
    )
    (wheel,) = tmp_path.glob("millpond-*-py3-none-linux_*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "millpond/py.typed" in names
    assert "millpond/native/include/millpond/pool.h" in names
    assert "millpond/native/lib/cmake/millpond/millpond-config.cmake" in names
    assert not [name for name in names if "libabsl" in name]
    run(venv / "bin/pip", "install", "-q", "--no-index", wheel)

    script = """
import millpond, millpond.torch
maps = open("/proc/self/maps").read()
assert "libcuda" not in maps
for attempt in (millpond.torch.install, millpond.default_pool):
    try:
        attempt()
    except millpond.MillpondError as error:
        print(error)
"""
    output = run(venv / "bin/python", "-I", "-c", script, CUDA_VISIBLE_DEVICES="")
    assert "pip install torch" in output
    assert "NVIDIA driver" in output or "libcuda.so.1" in output
    command = venv / "bin/millpond"
    trace = ROOT / "bench/traces/resnet50-prefetch.csv"
    assert "completed" in run(command, "replay", trace, "--allocator", "cub")
    assert "./dev" not in run(command, "replay", trace, "--allocator", "rmm", status=2)
    script = "import millpond; print(millpond.Pool().allocate(9), millpond.__file__)"
    assert "a venv" in run(command, "run", "--emulate", "1GiB", "--", sys.executable, "-c", script)


def test_options_statistics_trimming_and_recording(tmp_path):
    run_emulated(
        f"""
import pytest
pool = millpond.Pool(0, limit="512MiB")
assert pool.options() == millpond.Options(512 * MiB, 0.9, None, 0, None, False, False)
with pool.record({str(tmp_path / "trace.csv")!r}):
    pool.free(pool.allocate(100 * MiB))
block = pool.allocate(1000)
with pytest.raises(millpond.OutOfMemoryError, match="the limit option"):
    pool.allocate(600 * MiB)
stats = pool.statistics()
assert (stats.live_bytes, stats.peak_live_bytes, stats.failures) == (1000, 100 * MiB, 1)
assert stats.slow_path_stages["grow"] == 2 and not stats.uses_plain_segments
assert pool.trim() + pool.empty_cache() == 100 * MiB
pool.set_options(limit=None)
assert pool.options().limit is None
pool.set_options(oom_snapshot="oom.json")
assert pool.options().oom_snapshot == "oom.json"
for invalid_call in (lambda: pool.allocate(-1), lambda: pool.free(block + 1),
                     lambda: millpond.Pool(7), lambda: pool.set_options(limt=1)):
    with pytest.raises(ValueError):
        invalid_call()
""",
        "--options",
        "fraction=0.9",
    )
    assert (
        tmp_path / "trace.csv"
    ).read_text() == "op,id,bytes,stream,client,trace_version=3\nalloc,0,104857600,0\nfree,0,,0\n"


def test_pressure_callbacks_run_and_garbage_collection_can_be_disabled():
    output = run_emulated("""
import gc, pytest
gc.disable()
pool = millpond.default_pool()

class Garbage:
    def __init__(self):
        self.block, self.cycle = pool.allocate(600 * MiB), self
    def __del__(self):
        pool.free(self.block)

with millpond.on_pressure(lambda size: 1 / 0), millpond.on_pressure(pool.allocate):
    Garbage()
    Garbage()
millpond.garbage_collection.close()
with pytest.raises(millpond.OutOfMemoryError):
    pool.allocate(600 * MiB)
""")
    assert "ZeroDivisionError" in output


def test_processes_share_emulated_device_and_write_separate_traces(tmp_path):
    child = "import millpond; millpond.default_pool().allocate(600 << 20)"
    output = run_emulated(
        f"""
import subprocess, sys
for _ in range(2):
    subprocess.run([sys.executable, "-c", {child!r}], check=True)
{child}
subprocess.run([sys.executable, "-c", {child!r}])
""",
        "--trace",
        tmp_path / "job.csv",
    )
    assert "600.00 MiB used by other processes" in output
    assert {path.name for path in tmp_path.iterdir()} == {
        "job.csv",
        "job.2.csv",
        "job.3.csv",
        "job.4.csv",
    }
    assert "does not overwrite" in run(
        MILLPOND, "run", "--trace", tmp_path / "job.csv", "--", "true", status=2
    )


@pytest.mark.parametrize(
    ("arguments", "status", "expected_output"),
    [
        (["--", "sh", "-c", "echo $0; exit 7", "--json"], 7, "--json"),
        (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM, ""),
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["--options", "limt=1", "--", "true"], 2, "Invalid option"),
        (["--emulate", "big", "--", "true"], 2, "big"),
        (["--gpus", "2", "--", "true"], 2, "--emulate"),
        (["--trace", "/no/such/directory.csv", "--", "true"], 2, "Cannot write"),
        ([], 2, "COMMAND"),
    ],
)
def test_run_returns_command_status_or_reports_error(arguments, status, expected_output):
    assert expected_output in run(MILLPOND, "run", *arguments, status=status)


def test_run_executes_shadowed_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('custom')")
    assert (
        run(MILLPOND, "run", "--", sys.executable, "-c", "", PYTHONPATH=str(tmp_path)) == "custom\n"
    )
