// Thrust and CCCL's resource concept, on streams that do not wait for one another.
#include <millpond/memory_resource.h>
#include <millpond/thrust.h>
#include <thrust/device_vector.h>
#include <thrust/sort.h>

#include <cstdio>

using millpond::kMiB;

#if CCCL_VERSION >= 3001000
static_assert(cuda::mr::resource_with<millpond::MemoryResource, cuda::mr::device_accessible>);
#else
static_assert(cuda::mr::async_resource_with<millpond::MemoryResource, cuda::mr::device_accessible>);
#endif

int main() {
  cudaStream_t streams[3];
  for (cudaStream_t& stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  millpond::MemoryResource resource;
  millpond::ThrustAllocator<int> allocator;
  for (std::size_t step = 1; step <= 20; ++step) {
    cudaStream_t stream = streams[step % 3];
    const std::size_t bytes = step * 10 * kMiB;
    void* ordered = resource.allocate(stream, bytes);
    void* unordered = resource.allocate_sync(bytes);
    const thrust::device_ptr<int> numbers = allocator.allocate(bytes / sizeof(int));
    for (void* block : {ordered, unordered, static_cast<void*>(numbers.get())}) {
      cudaMemsetAsync(block, 0, bytes, stream);
    }
    allocator.deallocate(numbers, bytes / sizeof(int));
    resource.deallocate_sync(unordered, bytes);
    resource.deallocate(stream, ordered, bytes);
  }

  thrust::device_vector<int, millpond::ThrustAllocator<int>> vector(1 << 20, 7);
  vector[5] = 3;
  millpond::ThrustAllocator<char> scratch;
  thrust::sort(thrust::cuda::par(scratch).on(streams[0]), vector.begin(), vector.end());
  std::printf("minimum=%d\n", static_cast<int>(vector[0]));
  try {
    vector.resize(std::size_t{1} << 40);
  } catch (const std::bad_alloc& error) {
    std::puts(error.what());
  }
  return cudaDeviceSynchronize();
}
