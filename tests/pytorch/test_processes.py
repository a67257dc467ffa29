"""Installation, worker processes, distributed ranks and process exit."""

import json
import socket
import subprocess
from pathlib import Path

import pytest
from millpond._layout import PROGRAM

SCRIPTS = Path(__file__).with_name("scripts")
JOBS = Path(__file__).parents[2] / "bench/pytorch/jobs.py"
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_torchrun_arguments():
    address = ("--master-addr=127.0.0.1", f"--master-port={find_free_port()}")
    return ("-m", "torch.distributed.run", "--nproc-per-node=2", *address)


def test_install_applies_options_without_initializing_cuda(run_python):
    script = """
import os; os.environ.pop("NCCL_GRAPH_REGISTER", None)
import millpond.torch; millpond.torch.install(limit="1GiB")
import torch
assert not torch.cuda.is_initialized()
retained = torch.ones(4, device="cuda")
print(torch.cuda.get_allocator_backend(), millpond.default_pool().options().limit)
millpond.torch.install(limit="2GiB")
print(millpond.default_pool().options().limit, flush=True)
os.system("printenv NCCL_GRAPH_REGISTER")
"""
    assert run_python(script).split() == ["millpond", str(2**30), str(2**31), "0"]


@pytest.mark.emulated
def test_install_example_reaches_its_limit(run_python):
    assert "the limit option, 2.00 GiB" in run_python(EXAMPLES / "first_torch.py")


@pytest.mark.emulated
def test_unmodified_example_produces_summary_and_trace(run_python, tmp_path):
    trace = tmp_path / "job.csv"
    flags = ["--emulate", "8GiB", "--summary", "--trace", trace]
    assert "0 failures" in run_python(EXAMPLES / "plain_torch.py", flags=flags)
    subprocess.run([PROGRAM, "fit", trace], check=True, capture_output=True, env={})


def test_install_errors_include_remedy(run_python, tmp_path):
    script = """
import os, torch, millpond.torch

def try_install(**options):
    try:
        millpond.torch.install(**options)
    except (ValueError, millpond.MillpondError) as error:
        print(error)

try_install(limt=1)
try_install()
os.environ["CXX"] = "false"
try_install()
old_build = millpond._torch_extension.find_torch_build()._replace(version="2.9.1")
millpond._torch_extension.find_torch_build = lambda: old_build
try_install()
torch.cuda.init()
try_install()
"""
    output = run_python(script, CXX="no-such-compiler", MILLPOND_CACHE=str(tmp_path / "cache"))
    for expected in (
        "Invalid option",
        "Install g++",
        "does not compile",
        "--upgrade torch",
        "millpond run --",
    ):
        assert expected in output


@pytest.mark.parametrize("options", ["", "debug=1"], ids=["pages", "plain allocations"])
def test_tensors_are_shared_with_spawned_and_forked_workers(options, run_python):
    assert "all checks passed" in run_python(SCRIPTS / "workers.py", MILLPOND_OPTIONS=options)


@pytest.mark.two_gpus
@pytest.mark.idle_device
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_ranks_release_between_collectives_and_each_has_a_trace(
    wrapper, run_python, tmp_path, executes_kernels
):
    flags = ["--trace", tmp_path / "job.csv"]
    if not executes_kernels:
        flags += ["--emulate", "4GiB", "--gpus", 2, "--blocking-calls", "--deadlock-timeout", 60]
    output = run_python(
        SCRIPTS / "ranks.py", flags=flags, module=make_torchrun_arguments(), WRAPPER=wrapper
    )
    assert output.count("released under pressure") == 2
    traces = sorted(tmp_path.glob("*.csv"))
    assert [trace.name for trace in traces] == ["job.rank0.csv", "job.rank1.csv"]
    if not executes_kernels:
        for trace in traces:
            subprocess.run([PROGRAM, "replay", trace], check=True, capture_output=True, env={})


@pytest.mark.two_gpus
def test_ranks_export_graph_buffers_and_register_only_native_segments(run_python):
    output = run_python(
        SCRIPTS / "communication.py",
        flags=["--summary"],
        module=make_torchrun_arguments(),
        TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1",
    )
    assert output.count("all checks passed") == 2
    assert output.count("torch uses its own allocator for graph pools") == 2


def test_native_allocator_serves_tensors_after_rdma_import(run_python, tmp_path):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/engine.py").touch()
    script = """
import importlib.util, millpond, torch
earlier = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
assert importlib.util.find_spec("mooncake")
cached = torch.empty_like(earlier)
assert millpond.default_pool().statistics().live_bytes == 200 << 20
import mooncake.engine
cached = torch.empty_like(earlier)
cached.record_stream(torch.cuda.Stream())
assert millpond.default_pool().statistics().live_bytes == 100 << 20
assert torch.cuda.memory_allocated() == 200 << 20
del earlier, cached
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() == 0
"""
    output = run_python(script, flags=["--summary"])
    assert "torch uses its own allocator from now on, because mooncake" in output
    assert "torch bypassed the pool for 100.00 MiB" in output


@pytest.mark.emulated
@pytest.mark.parametrize("job", ["changing", "decode"])
def test_real_models_run_unchanged(job, run_python):
    script = f"import runpy, sys; sys.argv[1:] = [{job!r}]\n"
    script += f"runpy.run_path({str(JOBS)!r}, run_name='__main__')"
    output = run_python(script, flags=["--emulate", "24GiB"])
    statistics = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert 2**30 < statistics["peak_live_bytes"] <= statistics["peak_held_bytes"]
    assert statistics["peak_held_bytes"] < statistics["peak_live_bytes"] * 1.05 + 2**27
