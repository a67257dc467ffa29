// Allocates libtorch's tensors from Millpond.
#include <ATen/ops/empty.h>
#include <millpond/libtorch.h>
#include <millpond/size.h>

#include <cstdio>

int main() {
  millpond::InstallInLibtorch("limit=1GiB");

  const auto options = at::TensorOptions(at::kCUDA).dtype(at::kByte);
  const at::Tensor tensor = at::empty({64 * millpond::kMiB}, options);
  std::printf("Allocated: %zu bytes\n", millpond::Pool::Default().statistics().live_bytes);
  try {
    at::empty({2 * millpond::kGiB}, options);
  } catch (const c10::OutOfMemoryError& error) {
    std::puts(error.what_without_backtrace());
  }
}
