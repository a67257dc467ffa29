#include "bench/conv/runtime.h"

#include <utility>

#include "bench/testbed/gemm.h"

namespace millpond::bench {

// Reads are checked only on the emulator: on a GPU, library kernels overwrite the test pattern.
Runtime::Runtime(Testbed& testbed, const Setup& setup, std::size_t stream_count,
                 const ConvOptions& options, bool should_check)
    : testbed_(testbed),
      should_check_(should_check),
      should_check_reads_(should_check && setup.is_emulated),
      streams_(testbed.AddStreams(stream_count)),
      allocator_(MakeAllocator(setup.allocator, streams_)),
      libraries_(allocator_->pool() != nullptr ? *allocator_->pool()
                                               : empty_pool_.emplace(Device(0), Options()),
                 {.workspaces = this}),
      convolutions_(libraries_, options) {}

void* Runtime::RecordAllocation(void* pointer, std::size_t bytes, Stream stream) {
  if (pointer == nullptr) return nullptr;
  ++testbed_.clock();
  trace_builder_->Alloc(AddressOf(pointer), bytes, AddressOf(stream.handle()));
  if (should_check_) testbed_.BeginBlock(pointer, bytes, stream.handle());
  return pointer;
}

void* Runtime::Allocate(std::size_t bytes, Stream stream) {
  return RecordAllocation(allocator_->Allocate(bytes, stream.handle()), bytes, stream);
}

void* Runtime::TryAllocate(std::size_t bytes, Stream stream) {
  return RecordAllocation(allocator_->TryAllocate(bytes, stream.handle()), bytes, stream);
}

void Runtime::Free(void* pointer, std::size_t bytes, Stream stream) noexcept {
  try {
    ++testbed_.clock();
    if (trace_builder_) trace_builder_->Free(AddressOf(pointer), AddressOf(stream.handle()));
    if (should_check_) testbed_.EndBlock({pointer, bytes});
    allocator_->Free(pointer, bytes, stream.handle());
  } catch (const Error&) {
    // The context has a sticky error, which the run's final synchronization reports.
  }
}

Runtime::Tensor Runtime::AllocateTensor(std::size_t bytes, std::size_t stream) {
  return {new Block{Allocate(bytes, streams_[stream]), bytes}, [this, stream](const Block* block) {
            Free(block->pointer, block->bytes, streams_[stream]);
            delete block;
          }};
}

void Runtime::Read(const Tensor& tensor, std::size_t stream) {
  if (should_check_reads_) testbed_.ReadBlock(*tensor, streams_[stream]);
}

void Runtime::Convolve(ConvPass pass, const ConvShape& shape, const Tensor& input,
                       const Tensor& filter, const Tensor& output, std::size_t stream) {
  convolutions_.Run(pass, shape, {input->pointer, filter->pointer, output->pointer},
                    streams_[stream]);
}

void Runtime::Multiply(const Tensor& a, const Tensor& b, const Tensor& c, int rows, int inner,
                       int columns, std::size_t stream) {
  const Lease<cublasContext> blas = libraries_.Cublas(streams_[stream]);
  libraries_.Guard({"cublasSgemm", CublasStatus}, [&] {
    return Gemm(blas, a->pointer, b->pointer, c->pointer, rows, inner, columns);
  });
}

Trace Runtime::TakeTrace() {
  return std::move(*std::exchange(trace_builder_, std::nullopt)).Finish();
}

}  // namespace millpond::bench
