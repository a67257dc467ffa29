// Prints one of Millpond's error messages, for test_doctor_messages.py.
// Usage: millpond_provoke_error SCENARIO, on a device with 8 GiB.
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "millpond/millpond.h"

namespace millpond {
namespace {

constexpr int kCudaErrorMemoryAllocation = 2;
constexpr int kCublasAllocFailed = 3;
constexpr int kCublasInvalidValue = 7;
constexpr int kCublasExecutionFailed = 13;
constexpr int kCudnnSublibraryVersionMismatch = 1002;
constexpr GuardedCall kGemm{"cublasSgemm", CublasStatus};

void AllocateTwice(std::size_t bytes, const Options& options = {},
                   Memory memory = Memory::kDevice) {
  Pool pool(Device(0), memory, options);
  for (int i = 0; i < 2; ++i) (void)pool.Allocate(bytes, Stream::Legacy());
}

// Makes a guarded call that returns `status` while `allocated_bytes` are allocated.
void FailGuardedCall(const GuardedCall& call, int status, std::size_t allocated_bytes = kMiB) {
  Pool pool(Device(0));
  (void)pool.Allocate(allocated_bytes, Stream::Legacy());
  Libraries(pool).Guard(call, [status] { return status; });
}

// For the states that need a graph, a second process or a full host. The message is still the
// library's.
[[noreturn]] void ThrowOutOfMemory(Shortage shortage) {
  shortage.requested_bytes = kGiB;
  shortage.card_total_bytes = shortage.bound_bytes = 8 * kGiB;
  throw OutOfMemory(shortage);
}

void AllocateAfterFork() {
  Pool pool(Device(0));
  (void)pool.Allocate(kMiB, Stream::Legacy());
  if (fork() == 0) (void)pool.Allocate(kGiB, Stream::Legacy());
  wait(nullptr);
}

void LoadCudnn() {
  Pool pool(Device(0));
  (void)Libraries(pool).Cudnn(Stream::Legacy());
}

void RunScenario(const std::string& name) {
  const std::map<std::string, std::function<void()>> scenarios = {
      {"job_too_large", [] { AllocateTwice(5 * kGiB); }},
      {"request_exceeds_device", [] { AllocateTwice(9 * kGiB); }},
      {"limit", [] { AllocateTwice(2 * kGiB, {.limit = kGiB}); }},
      {"pinned_limit", [] { AllocateTwice(8 * kMiB, {.limit = 4 * kMiB}, Memory::kPinnedHost); }},
      {"pinned_host", [] { ThrowOutOfMemory({.is_host_memory = true}); }},
      {"other_processes", [] { ThrowOutOfMemory({.others_bytes = 7 * kGiB}); }},
      {"graphs", [] { ThrowOutOfMemory({.pool = {.pending_bytes = kGiB}}); }},
      {"capture", [] { ThrowOutOfMemory({.pool = {.pending_bytes = kGiB}, .in_capture = true}); }},
      {"fragmented_segments",
       [] { ThrowOutOfMemory({.pool = {.cached_bytes = kGiB, .backing = Backing::kSegments}}); }},
      {"fragmented_pages",
       [] {
         ThrowOutOfMemory({.pool = {.cached_bytes = kGiB, .backing = Backing::kVirtualMemory}});
       }},
      {"library_out_of_memory", [] { FailGuardedCall(kGemm, kCublasAllocFailed, 7 * kGiB); }},
      {"library_not_repeatable",
       [] {
         FailGuardedCall({"cublasSaxpy", CublasStatus, false}, kCublasAllocFailed, 7 * kGiB);
       }},
      {"library_with_free_memory",
       [] {
         FailGuardedCall({"cudaLaunchKernel", CudaStatus}, kCudaErrorMemoryAllocation);
       }},
      {"library_execution_failure", [] { FailGuardedCall(kGemm, kCublasExecutionFailed); }},
      {"library_bad_argument", [] { FailGuardedCall(kGemm, kCublasInvalidValue); }},
      {"library_version",
       [] {
         FailGuardedCall({"cudnnCreate", CudnnStatus}, kCudnnSublibraryVersionMismatch);
       }},
      {"invalid_device", [] { const Pool pool(Device(3)); }},
      {"fork", AllocateAfterFork},
      {"create_pool", [] { const Pool pool(Device(0)); }},
      {"load_cudnn", LoadCudnn},
  };
  scenarios.at(name)();
}

}  // namespace
}  // namespace millpond

int main(int argument_count, char** arguments) try {
  millpond::RunScenario(argument_count > 1 ? arguments[1] : "");
  return 0;
} catch (const millpond::Error& error) {
  std::cout << error.what() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "Unknown scenario or unexpected exception: " << error.what() << '\n';
  return 1;
}
