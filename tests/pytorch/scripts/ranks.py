"""One of two ranks, which reclaim memory at different steps while collectives are in flight."""

import os

import millpond
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).cuda()
if os.environ["WRAPPER"] == "ddp":
    # init_sync compares computed values, and the emulator executes no kernels.
    executes_kernels = "MILLPOND_EMULATED_CARD" not in os.environ
    model = torch.nn.parallel.DistributedDataParallel(model, init_sync=executes_kernels)
else:
    for module in (*model, model):
        fully_shard(module)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
pool = millpond.default_pool()
for step in range(8):
    model(torch.randn(4096 * (1 + (step + rank) % 3), 2048, device="cuda")).sum().backward()
    if step % 2 == rank:
        pool.make_room(torch.cuda.mem_get_info()[0] + 2**26)
    elif step % 4 == 3:
        torch.cuda.empty_cache()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
if pool.statistics().slow_path_stages["release"] > 0:
    print("released under pressure")
dist.destroy_process_group()
