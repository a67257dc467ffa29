"""Released packages that run on PyTorch. Each script in `stacks` asserts its own results."""

import re
import socket
from pathlib import Path

import pytest
from conftest import BUILD

SCRIPTS = Path(__file__).with_name("stacks")
ENVIRONMENT = {
    # No package may use the network.
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # Compiling this kernel takes minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "MILLPOND_CACHE": str(BUILD / "torch-layers"),
    "TRITON_HOME": str(BUILD / "stack-caches"),
    "VLLM_CACHE_ROOT": str(BUILD / "stack-caches/vllm"),
}


@pytest.fixture
def run_stack(run_script):
    def run_stack(name, package, gpus=1, uses_torchrun=False, **variables):
        launcher = []
        if uses_torchrun:
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={gpus}"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        script = (SCRIPTS / f"{name}.py").read_text()
        return run_script(
            script, package, "torch", gpus=gpus, launcher=launcher, **ENVIRONMENT, **variables
        )

    return run_stack


@pytest.mark.parametrize(
    ("name", "package"),
    [("trainer", "accelerate"), ("lightning_fit", "lightning"), ("diffusion", "diffusers")],
)
def test_single_process_job_allocates_from_pool(name, package, run_stack):
    peaks, output = run_stack(name, package)
    assert peaks["torch"] > 256
    assert "bypassed" not in output


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(
    ("name", "package", "zero_stage"),
    [("fsdp", "transformers", ""), ("zero", "deepspeed", "2"), ("zero", "deepspeed", "3")],
)
def test_sharded_job_allocates_from_pool(name, package, zero_stage, gpus, run_stack):
    peaks, output = run_stack(name, package, gpus, uses_torchrun=True, ZERO_STAGE=zero_stage)
    assert peaks["torch"] > 256
    assert output.count(", 0 failures") == gpus


@pytest.mark.parametrize("gpus", [1, 2])
def test_vllm_profiles_captures_and_sleeps(gpus, run_stack):
    _, output = run_stack(
        "vllm_engine", "vllm", gpus, RANK_COUNT=str(gpus), VLLM_LOGGING_LEVEL="DEBUG"
    )
    assert bool(re.search(r"Registering [1-9]\d* cuda graph addresses", output)) == (gpus > 1)
    assert "Graph capturing finished" in output
    assert ("uses its own allocator for graph pools" in output) == (gpus > 1)


def test_torch_memory_saver_frees_paused_memory(run_stack):
    _, output = run_stack("memory_saver", "torch_memory_saver")
    assert "because torch_memory_saver is preloaded" in output
    assert "preload mode uses native" in output
    assert "torch mode uses millpond" in output
