import millpond.torch
import torch

millpond.torch.install(limit="2GiB")  # Before the first use of a GPU.

model = torch.nn.Linear(4096, 4096, device="cuda")
model(torch.ones(1024, 4096, device="cuda")).sum().backward()
print(f"Peak: {millpond.default_pool().statistics().peak_held_bytes >> 20} MiB reserved")

try:
    torch.empty(1 << 30, device="cuda")
except torch.OutOfMemoryError as error:
    print(error)
