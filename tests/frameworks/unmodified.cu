// A program that does not use Millpond's API. By default nvcc links it to the static runtime.
#include <cstdio>

__global__ void WriteIndices(int* numbers) { numbers[threadIdx.x] = threadIdx.x; }

int main() {
  int last = 0;
  for (std::size_t step = 1; step <= 40; ++step) {
    int* synchronous = nullptr;
    int* ordered = nullptr;
    cudaMalloc(&synchronous, step * 25 << 20);
    cudaMallocAsync(&ordered, 1024, nullptr);
    WriteIndices<<<1, 32>>>(synchronous);
    cudaMemcpy(ordered, synchronous, 128, cudaMemcpyDefault);
    cudaMemcpy(&last, ordered + 31, sizeof last, cudaMemcpyDefault);
    cudaFreeAsync(ordered, nullptr);
    cudaFree(synchronous);
  }
  std::printf("last=%d\n", last);
  return cudaGetLastError();
}
