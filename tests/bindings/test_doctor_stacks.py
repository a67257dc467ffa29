"""millpond doctor on the messages of inference engines, data libraries and launchers."""

import pickle

import pytest
from doctor_helpers import diagnose_log, get_cause_ids, read_log, run_doctor
from programs import ROOT

CUDA_ERROR = "RuntimeError: CUDA error: out of memory\n"
TORCH_ERROR = read_log("batch_is_too_large").splitlines(keepends=True)[-1]
LLAMA_ERROR = (
    "ggml_backend_cuda: allocating 900.00 MiB on device 0: cudaMalloc failed: out of memory\n"
)
TENSORRT_ERROR = "[TRT] [E] Error Code 2: OutOfMemory (Requested size was 4294967296 bytes.)\n"
CUPY_ERROR = "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 2,147,483,648 bytes "


def make_frame(path, function="run"):
    return f'  File "/env/site-packages/{path}", line 1, in {function}\n'


# A log, its expected first cause, and a substring of that cause's advice.
CASES = {
    "vllm weights": (
        make_frame("vllm/v1/worker.py", "load_model") + TORCH_ERROR,
        "job-too-large",
        "--tensor-parallel-size",
    ),
    "vllm serving": (
        "(EngineCore pid=1) GPU KV cache size: 9 tokens\n" + TORCH_ERROR,
        "fraction-too-high",
        "Lower --gpu-memory-utilization",
    ),
    "vllm startup": (
        "Free memory on device is less than desired GPU memory utilization\n",
        "others-hold-memory",
        "--gpu-memory-utilization below",
    ),
    "vllm fragmentation": (
        make_frame("vllm/v1/worker.py") + read_log("cache_fragmented"),
        "fragmentation",
        "expandable_segments",
    ),
    "sglang startup": (
        "Not enough memory. Please try to increase --mem-fraction-static.\n",
        "cap-too-low",
        "Raise --mem-fraction-static",
    ),
    "sglang serving": (
        "Prefill batch. #running-req: 9\n" + make_frame("sglang/srt/a.py") + TORCH_ERROR,
        "fraction-too-high",
        "Lower --mem-fraction-static",
    ),
    "sglang cache": (
        "Decode out of memory. Try to lower your batch size.\n",
        "job-too-large",
        "--max-running-requests",
    ),
    "llama.cpp device": (LLAMA_ERROR, "job-too-large", "900.00 MiB. Lower --n-gpu-layers"),
    "llama.cpp host": (
        "llama_model_load: unable to allocate CPU buffer\n",
        "host-memory",
        "--no-mmap",
    ),
    "tensorrt device": (TENSORRT_ERROR, "job-too-large", "4.00 GiB. Lower the optimization"),
    "tensorrt workspace": (
        "Could not find any implementation for node conv1\n",
        "cap-too-low",
        "--memPoolSize",
    ),
    "tensorrt tactic": (
        TENSORRT_ERROR + "Could not find any implementation for node conv1\n",
        "job-too-large",
        "--maxShapes",
    ),
    "onnx runtime limit": (
        "[ONNXRuntimeError] Available memory of 0 is smaller than requested bytes of 256\n",
        "cap-too-low",
        "gpu_mem_limit",
    ),
    "onnx runtime size": (
        f"Failed to allocate memory for requested buffer of size {2**50}\n",
        "request-beyond-card",
        "how its size is computed",
    ),
    "cupy device": (
        CUPY_ERROR + "(allocated so far: 1,048,576 bytes).\n",
        "job-too-large",
        "2.00 GiB; allocated: 1.00 MiB",
    ),
    "cupy limit": (
        CUPY_ERROR + "(allocated so far: 0 bytes, limit set to: 1,073,741,824 bytes).\n",
        "cap-too-low",
        "limit: 1.00 GiB. Raise CUPY_GPU_MEMORY_LIMIT",
    ),
    "rmm bad_alloc": (
        make_frame("cudf/frame.py") + "MemoryError: std::bad_alloc\n",
        "job-too-large",
        "CUDF_SPILL",
    ),
    "rmm limit": (
        "MemoryError: std::bad_alloc: RMM failure at:a.cpp:1: Exceeded memory limit 8\n",
        "cap-too-low",
        "maximum_pool_size",
    ),
    "pycuda": ("pycuda._driver.MemoryError: cuMemAlloc failed\n", "job-too-large", "smaller"),
    "xgboost": (
        "Memory allocation error on worker 0\n- Free memory: 1.5GB\n- Requested memory: 3GB\n",
        "job-too-large",
        "3.00 GiB; free: 1.50 GiB. Use QuantileDMatrix",
    ),
    "deepspeed killed": (
        "[launch.py:1:sigkill_handler] ['train'] exits with return code = -9\n",
        "host-memory",
        "offload to nvme",
    ),
    "deepspeed pinning": (
        make_frame("deepspeed/runtime/a.py") + "t.pin_memory()\nCUDA error: invalid argument\n",
        "pinned-memory",
        "offload_optimizer",
    ),
    "ray monitor": (
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.\n",
        "host-memory",
        "num_cpus",
    ),
    "ray worker": (
        "(raylet) Worker unexpectedly exits with a connection error code 2.\n",
        "host-memory",
        "num_cpus",
    ),
    "slurm memory": ("srun: error: node1: task 0: Out Of Memory\n", "host-memory", "--mem-per-cpu"),
    "slurm timeout": (
        "Killed\nslurmstepd: error: *** JOB 1 CANCELLED DUE TO TIME LIMIT ***\n",
        "killed-externally",
        "--time",
    ),
    "kubernetes limit": ("Reason: OOMKilled\nExit Code: 137\n", "host-memory", "limits.memory"),
    "kubernetes eviction": (
        "The node was low on resource: memory.\n",
        "host-memory",
        "requests.memory",
    ),
    "kubernetes probe": (
        "Exit Code: 137\nContainer a failed liveness probe, will be restarted\n",
        "killed-externally",
        "startupProbe",
    ),
    "pinning in c": ("cudaHostAlloc failed: out of memory\n", "pinned-memory", "Pin less"),
    "pinning twice": (
        ("t.pin_memory()\n" + "other\n" * 9) + "t.pin_memory()\n" + CUDA_ERROR,
        "pinned-memory",
        "pin_memory=False",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_message_gives_cause_with_advice_in_own_settings(name):
    log, cause, advice = CASES[name]
    first = diagnose_log(log)["findings"][0]
    assert first["id"] == cause
    assert advice in first["advice"]


@pytest.mark.parametrize(
    "line",
    [
        "engine.OutOfMemoryError: 3 GiB",
        "MemoryError: arena is full",
        "fatal: could not allocate 64 MiB",
        "E1: not enough VRAM",
    ],
)
@pytest.mark.parametrize(
    "prefix", ["start\n", read_log("cudnn_is_missing").splitlines(keepends=True)[0]]
)
def test_unknown_out_of_memory_error_is_quoted_with_nonzero_status(prefix, line):
    log = f"{prefix}{line}\n" + "cleaning up\n" * 9
    report = diagnose_log(log, status=1)
    assert (report["findings"], report["unrecognized_error"]) == ([], f"line 2: {line}")
    assert "not recognised" in run_doctor("-", log=log, status=1)


@pytest.mark.parametrize(
    "log",
    [
        "To avoid out of memory errors, lower the batch size\n",
        "failed to allocate a port\n",
        "ggml_cuda_host_malloc: failed to allocate 9.00 MiB of pinned memory: out of memory\n",
        TENSORRT_ERROR + "Engine generation completed in 9 seconds.\n",
        LLAMA_ERROR + "loading\n" * 9 + "main: server is listening\n",
        (LLAMA_ERROR + "retrying with fewer layers\n" + "loading\n" * 9) * 2,
        "Traceback (most recent call last):\n" + TORCH_ERROR + "Reducing batch size to 4\ndone\n",
    ],
)
def test_harmless_or_recovered_error_is_not_a_finding(log):
    assert diagnose_log(log, status=0)["findings"] == []


@pytest.mark.parametrize(
    "log",
    [
        "server is listening\n" + LLAMA_ERROR + "server is listening\n",
        "Traceback (most recent call last):\n" + TORCH_ERROR + "Application startup complete.\n",
        TORCH_ERROR + "Retrying the connection\ndone\n",
        TORCH_ERROR + "retrying\ngiving up\n",
    ],
)
def test_restart_or_unrelated_retry_does_not_hide_failure(log):
    assert get_cause_ids(diagnose_log(log))[0] == "job-too-large"


@pytest.mark.parametrize(("growth_mib", "cause"), [(100, "memory-retained"), (0, "job-too-large")])
def test_growing_usage_ranks_retained_memory_first(growth_mib, cause):
    steps = (f"step {i}, loss: 0.5, allocated: {900 + growth_mib * i} MiB\n" for i in range(9))
    ids = get_cause_ids(diagnose_log("".join(steps) + TORCH_ERROR))
    assert ids[0] == cause
    assert set(ids) == {"memory-retained", "job-too-large"}


@pytest.mark.parametrize(
    ("log", "is_settled"),
    [
        ("Killed\n", False),
        ("Killed\nslurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n", True),
        ("MemoryError\n", False),
        ("MemoryError: Unable to allocate 9 GiB for an array with shape (9,)\n", True),
        (TORCH_ERROR, False),
        (make_frame("transformers/a.py", "from_pretrained") + TORCH_ERROR, True),
        # Memory that was scarce at startup makes a cause likely, but excludes no other.
        ("totalMemory: 8.00GiB freeMemory: 1.00GiB\n" + CUDA_ERROR, False),
    ],
)
def test_cause_is_settled_only_if_others_are_excluded(log, is_settled):
    assert diagnose_log(log)["findings"][0]["is_settled"] == is_settled


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (pickle.dumps({"segments": []}), 2),
        (b'{"traceEvents": []}', 0),
        ((ROOT / "tests/bench/samples/trace-v2.csv").read_bytes(), 0),
        ((ROOT / "tests/bench/samples/snapshot-v1.json").read_bytes(), 1),
    ],
    ids=["pickle", "profile", "trace", "snapshot"],
)
def test_memory_recording_suggests_report(data, status):
    assert "millpond report FILE" in run_doctor("-", log=data, status=status)
