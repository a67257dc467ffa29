#include <millpond/millpond.h>

#include <iostream>

int main() try {
  using millpond::kMiB;
  millpond::Pool pool(millpond::Device(0), {.limit = 512 * kMiB});
  const millpond::Stream stream = millpond::Stream::Legacy();  // Or any cudaStream_t.

  // An optional buffer, which the callback frees when a request would otherwise fail.
  millpond::Buffer optional_buffer(pool, 300 * kMiB, stream);
  const millpond::Registration registration =
      pool.OnPressure([&](std::size_t) { optional_buffer.Reset(); });

  const millpond::Buffer activations(pool, 400 * kMiB, stream);
  std::cout << "Allocated: " << millpond::FormatSize(pool.statistics().live_bytes) << '\n';

  try {
    const millpond::Buffer over_limit(pool, 200 * kMiB, stream);
  } catch (const millpond::OutOfMemory& error) {
    std::cout << error.what() << '\n';
  }
} catch (const millpond::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
