"""Trains a small network, and checks that the default pool owns its tensors."""

import millpond
import torch
from torch import nn

model = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 62 * 62, 512), nn.Linear(512, 10)
).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    activations = [torch.randn(32, 3, 64, 64, device="cuda")]
    for layer in model:
        activations.append(layer(activations[-1]))
    labels = torch.zeros(32, dtype=torch.long, device="cuda")
    nn.functional.cross_entropy(activations[-1], labels).backward()
    optimizer.step()
torch.cuda.synchronize()

tensors = [*activations, labels]
for parameter in model.parameters():
    state = optimizer.state[parameter]
    tensors += [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
for tensor in tensors:
    # This raises if the pointer is not an allocated block of the pool.
    millpond.default_pool(0).record_use(tensor.untyped_storage().data_ptr(), 0)
print(f"torch {torch.__version__}, backend {torch.cuda.get_allocator_backend()}")
print(f"PyTorch's peak: {torch.cuda.max_memory_allocated() / 2**20:.2f} MiB")
