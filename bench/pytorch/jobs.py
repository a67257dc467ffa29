"""PyTorch jobs that run unchanged under any allocator. Each prints its metrics as JSON."""

import csv
import ctypes
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
Metrics = dict[str, Any]


class Trainer:
    """ResNet-50 with deterministic kernels, so that losses must match across allocators."""

    def __init__(self) -> None:
        import torchvision

        torch.manual_seed(0)
        torch.backends.cudnn.deterministic = True
        self.model = torchvision.models.resnet50().cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)

    def step(self, images: Any) -> Any:
        self.optimizer.zero_grad()
        labels = torch.arange(len(images), device="cuda") % 1000
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def make_batch(batch_size: int, side: int) -> Any:
    return torch.randn(batch_size, 3, side, side, device="cuda")


def run_steps(step_count: int, step: Callable[[int], Any]) -> Metrics:
    """Runs the steps twice, and times the second run."""
    losses = [step(index) for index in range(step_count)]
    torch.cuda.synchronize()
    start = time.perf_counter()
    losses += [step(index) for index in range(step_count)]
    torch.cuda.synchronize()
    step_ms = (time.perf_counter() - start) / step_count * 1000
    stats = torch.cuda.memory_stats()
    return {
        "peak_live_bytes": stats["requested_bytes.all.peak"],
        "peak_held_bytes": stats["reserved_bytes.all.peak"],
        "step_ms": step_ms,
        "losses": [float(loss) for loss in losses],
    }


def train_changing_shapes() -> Metrics:
    """Trains at a different resolution and batch size each step."""
    trainer = Trainer()
    randrange = random.Random(1).randrange
    shapes = [(randrange(24, 65, 8), randrange(128, 321, 16)) for _ in range(10)]
    return run_steps(len(shapes), lambda index: trainer.step(make_batch(*shapes[index])))


def train_on_streams() -> Metrics:
    """Trains on four streams in round-robin order, and creates each batch on a fifth."""
    trainer = Trainer()
    loader, *workers = (torch.cuda.Stream() for _ in range(5))
    previous = torch.cuda.current_stream()

    def step(index: int) -> Any:
        nonlocal previous
        with torch.cuda.stream(loader):
            images = make_batch(24, 160 + 32 * (index % 3))
        worker = workers[index % len(workers)]
        worker.wait_stream(loader)
        worker.wait_stream(previous)
        images.record_stream(previous := worker)
        with torch.cuda.stream(worker):
            return trainer.step(images)

    return run_steps(8, step)


def decode_tokens() -> Metrics:
    """Decodes with a language model whose KV cache grows with each token."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).half().eval()

    def run_request(index: int) -> Any:
        tokens = torch.randint(3, 32000, (16 + 8 * index, 768 - 160 * index), device="cuda")
        cache = None
        # generate() reads its stop condition from the GPU, so it never ends on the emulator.
        for _ in range(24):
            with torch.inference_mode():
                output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
        return tokens.sum()

    return run_steps(3, run_request)


def find_largest_batch() -> Metrics:
    """Finds the largest batch size at which steps at two resolutions fit in 8 GiB."""
    total_bytes = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(8 * 2**30 / total_bytes, 1.0))
    trainer = Trainer()
    max_passing, min_failing = 0, 256
    while min_failing - max_passing > 1:
        batch_size = (max_passing + min_failing) // 2
        try:
            for side in (160, 224):
                trainer.step(make_batch(batch_size, side))
            max_passing = batch_size
        except torch.OutOfMemoryError:
            min_failing = batch_size
        trainer.optimizer.zero_grad()
        torch.cuda.empty_cache()
    return {"largest_batch": max_passing}


def _time_empty(element_count: int) -> float:
    device = torch.device("cuda")
    samples = []
    for _ in range(50):
        start = time.perf_counter_ns()
        for _ in range(2000):
            torch.empty(element_count, device=device)
        samples.append((time.perf_counter_ns() - start) / 2000)
    return statistics.quantiles(samples, n=10)[0]


def _time_cpp(trace: Path) -> float:
    from millpond._torch_extension import get_compile_command
    from millpond._torch_layer import LAYER

    with trace.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["op"] in ("alloc", "free")]
    slots: dict[str, int] = {}
    free_slots = list(range(len(rows), -1, -1))
    row_slots = []
    for row in rows:
        if row["op"] == "alloc":
            row_slots.append(slots.setdefault(row["id"], free_slots.pop()))
        else:
            row_slots.append(slots.pop(row["id"]))
            free_slots.append(row_slots[-1])
    array_type = ctypes.c_int64 * len(rows)
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "calls.so")
        subprocess.run(
            get_compile_command(LAYER, library),
            input=(SCRIPT_DIRECTORY / "calls.cc").read_bytes(),
            check=True,
        )
        time_calls = ctypes.CDLL(str(library)).TimeCalls
    time_calls.restype = ctypes.c_double
    sizes = array_type(*(int(row["bytes"] or 0) for row in rows))
    return float(time_calls(array_type(*row_slots), sizes, ctypes.c_int64(len(rows)), 40))


def measure_call_times() -> Metrics:
    """Nanoseconds for a torch.empty with its free, and for one call through the C++ interface."""
    return {
        "empty_small_ns": _time_empty(256),
        "empty_large_ns": _time_empty(2**26),
        "cpp_call_ns": _time_cpp(SCRIPT_DIRECTORY.parent / "traces/resnet50-multires.csv"),
    }


JOBS = {
    "changing": train_changing_shapes,
    "streams": train_on_streams,
    "decode": decode_tokens,
    "largest_batch": find_largest_batch,
    "calls": measure_call_times,
}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]]()))
