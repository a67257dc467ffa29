"""Suspend, resume and host overflow under PyTorch. Copies keep their values on the emulator."""

import millpond
import pytest
import torch

MiB = 1 << 20


@pytest.fixture
def pool():
    torch.cuda.init()
    pool = millpond.default_pool()
    yield pool
    pool.resume()
    pool.set_options(host_overflow=0, limit=None)


def test_tensors_and_graphs_survive_a_suspend(pool, executes_kernels):
    values = torch.rand(3 * MiB)
    inputs = torch.zeros_like(values, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = (inputs + 1) * 2
    inputs.copy_(values)
    reserved_bytes = torch.cuda.memory_reserved()

    result = pool.suspend()
    assert result.released_bytes + result.shared_bytes == reserved_bytes
    assert torch.cuda.memory_reserved() == result.shared_bytes
    with pytest.raises(RuntimeError, match="is suspended"):
        torch.empty(1, device="cuda")
    pool.resume()

    assert torch.equal(inputs.cpu(), values)
    graph.replay()
    assert not executes_kernels or torch.equal(outputs.cpu(), (values + 1) * 2)


def test_tensors_above_the_limit_overflow_and_later_ones_do_not(pool, executes_kernels):
    torch.cuda.empty_cache()
    pool.set_options(limit=torch.cuda.memory_reserved() + 40 * MiB, host_overflow="32MiB")
    values = torch.rand(MiB)
    tensors = [values.cuda() for _ in range(13)]
    overflow_count = pool.statistics().overflow_allocations
    assert pool.statistics().overflow_bytes > 0
    assert all(torch.equal(tensor.cpu(), values) for tensor in tensors)
    assert not executes_kernels or torch.equal(tensors[-1].mul_(2).cpu(), values * 2)

    tensors.clear()
    tensors += [values.cuda() for _ in range(8)]
    assert pool.statistics().overflow_allocations == overflow_count
    torch.cuda.empty_cache()
    assert pool.statistics().overflow_bytes == 0
