"""Sends tensors to a spawned process that does not call install(), and forks data loaders."""

import torch
import torch.multiprocessing as mp

MiB = 2**20


def make_pattern(size, start=0):
    return (torch.arange(size // 4, dtype=torch.int32) + start).view(torch.uint8)


def receive(first, queue, done):
    assert torch.cuda.get_allocator_backend() == "millpond"
    for tensor in (first, queue.get(), queue.get()):
        assert tensor.cpu().equal(make_pattern(len(tensor)))
        tensor.copy_(make_pattern(len(tensor), start=1).cuda(torch.cuda.device_count() - 1))
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    del tensor
    done.set()


if __name__ == "__main__":
    import millpond.torch

    millpond.torch.install(limit="256MiB")
    retained = [torch.empty(24 * MiB, dtype=torch.uint8, device="cuda") for _ in range(10)]
    del retained[::2]
    # One tensor within a page, one across pages, and one remapped from free blocks.
    sources = [make_pattern(size) for size in (1000, 20 * MiB, 70 * MiB)]
    tensors = [source.cuda() for source in sources]
    pool = millpond.default_pool()
    assert pool.options().debug or pool.statistics().slow_path_stages["defragment"] == 1

    spawn = mp.get_context("spawn")
    queue, done = spawn.Queue(), spawn.Event()
    child = spawn.Process(target=receive, args=(tensors[0], queue, done))
    child.start()
    for tensor in tensors[1:]:
        queue.put(tensor)
    child.join()
    assert child.exitcode == 0
    assert all(tensor.cpu().equal(make_pattern(len(tensor), start=1)) for tensor in tensors)

    def drop_inherited_tensors(_):
        retained.clear()

    loader = torch.utils.data.DataLoader(
        range(8),
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
        worker_init_fn=drop_inherited_tensors,
    )
    assert [int(item.cuda()) for item in loader] == list(range(8))
    print("all checks passed")
