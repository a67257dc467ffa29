// The emulated NCCL. A collective accesses its buffers and completes only after every rank has
// launched it, which exposes deadlocks. No data is exchanged: each rank uses its own input in place
// of the other ranks' inputs.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <tuple>
#include <vector>

#include "bench/emulator/library_memory.h"
#include "bench/emulator/stubs.h"

namespace millpond::emulator {
namespace {

constexpr int kSuccess = 0;
constexpr int kCudaError = 1;
constexpr int kSystemError = 2;
constexpr int kInvalidArgument = 4;
constexpr int kNotSupported = 5;
constexpr std::size_t kMaxRankCount = 512;

using UniqueId = std::array<char, 128>;  // The path of a file that stores a SharedState.

struct SplitArguments {
  int color = 0;
  int key = 0;
  UniqueId id{};
};

// The memory that a communicator's ranks share. Each array is indexed by rank.
struct SharedState {
  std::array<std::atomic<std::uint64_t>, kMaxRankCount> launch_counts;
  std::array<std::atomic<std::uint64_t>, kMaxRankCount> barrier_counts;
  std::array<SplitArguments, kMaxRankCount> split_arguments;
};

// A buffer that at least one communicator has registered. NCCL keeps using its physical memory, so
// the race detector reports an unmap or a free of it.
class RegisteredBuffer {
 public:
  RegisteredBuffer(std::uintptr_t address, std::size_t bytes) : address_(address), bytes_(bytes) {
    MillpondEmulator()->BeginBlock(address, bytes);
  }
  RegisteredBuffer(const RegisteredBuffer&) = delete;
  RegisteredBuffer& operator=(const RegisteredBuffer&) = delete;
  ~RegisteredBuffer() { MillpondEmulator()->EndBlock(address_, bytes_); }

 private:
  std::uintptr_t address_;
  std::size_t bytes_;
};

struct RegistrationTable {
  std::mutex mutex;  // Also guards each Communicator::registrations.
  std::map<std::uintptr_t, std::weak_ptr<RegisteredBuffer>> buffers;
};
RegistrationTable& registration_table = *new RegistrationTable;

struct Communicator {
  SharedState& shared;  // Never unmapped: pending work reads it.
  std::span<std::atomic<std::uint64_t>> launch_counts;
  int rank = 0;
  LibraryMemory memory;
  std::list<std::shared_ptr<RegisteredBuffer>> registrations{};
};

void WaitForAllRanks(const Communicator& communicator) {
  const auto counts =
      std::span(communicator.shared.barrier_counts).first(communicator.launch_counts.size());
  const std::uint64_t own_count = ++counts[communicator.rank];
  while (std::ranges::any_of(counts, [&](const auto& count) { return count < own_count; }))
    usleep(1000);
}

std::size_t GetByteCount(std::size_t count, int type) {
  static constexpr std::array<std::size_t, 12> kElementBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kElementBytes.at(type);
}

// Launches a collective that writes `copy_count` consecutive copies of `source` to `destination`.
int LaunchCollective(Communicator& communicator, CUstream stream, const char* source,
                     char* destination, std::size_t bytes, std::size_t copy_count = 1) {
  const auto address = [](const char* buffer) { return reinterpret_cast<CUdeviceptr>(buffer); };
  const std::uint64_t sequence_number = ++communicator.launch_counts[communicator.rank];
  const auto have_all_ranks_launched = [launch_counts = communicator.launch_counts,
                                        sequence_number] {
    return std::ranges::all_of(launch_counts,
                               [&](const auto& launched) { return launched >= sequence_number; });
  };
  CUresult result = MillpondEmulator()->Launch(
      stream, {.is_copy = true, .can_complete = have_all_ranks_launched});
  for (std::size_t i = 0;
       i < copy_count && result == CUDA_SUCCESS && source != nullptr && destination != nullptr;
       ++i) {
    result = cuMemcpyAsync(address(destination + i * bytes), address(source), bytes, stream);
  }
  return result == CUDA_SUCCESS ? kSuccess : kCudaError;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
  *version = 22'809;
  return kSuccess;
}
const char* ncclGetErrorString(int status) {
  return status == kSuccess     ? "no error"
         : status == kCudaError ? "unhandled cuda error"
                                : "invalid usage";
}
const char* ncclGetLastError() { return ""; }

int ncclGetUniqueId(UniqueId* id) {
  const int file = memfd_create("millpond-emulated-communicator", MFD_CLOEXEC);
  *id = {};
  std::snprintf(id->data(), id->size(), "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(SharedState)) == 0 ? kSuccess : kSystemError;
}

int ncclCommInitRank(Communicator** communicator, int rank_count, UniqueId id, int rank) {
  if (rank < 0 || rank >= rank_count || rank_count > static_cast<int>(kMaxRankCount))
    return kInvalidArgument;
  LibraryMemory memory;
  if (memory.Allocate(MillpondEmulator()->GetLibraryModel().communicator_bytes) != CUDA_SUCCESS)
    return kCudaError;
  const int file = open(id.data(), O_RDWR | O_CLOEXEC);
  void* shared = mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (shared == MAP_FAILED) return kSystemError;
  SharedState& state = *static_cast<SharedState*>(shared);
  *communicator =
      new Communicator{state, std::span(state.launch_counts).first(rank_count), rank, memory};
  // Keeps the file's owner alive until all ranks have opened it.
  WaitForAllRanks(**communicator);
  return kSuccess;
}
int ncclCommInitRankConfig(Communicator** communicator, int rank_count, UniqueId id, int rank) {
  return ncclCommInitRank(communicator, rank_count, id, rank);
}

int ncclCommSplit(const Communicator* parent, int color, int key, Communicator** communicator) {
  constexpr int kNoColor = -1;
  auto& arguments = parent->shared.split_arguments;
  arguments[parent->rank] = {color, key};
  if (const int status = ncclGetUniqueId(&arguments[parent->rank].id)) return status;
  WaitForAllRanks(*parent);
  std::vector<std::tuple<int, int, UniqueId>> members;  // Key, rank in `parent` and id.
  for (int rank = 0; rank < std::ssize(parent->launch_counts); ++rank) {
    if (arguments[rank].color == color)
      members.emplace_back(arguments[rank].key, rank, arguments[rank].id);
  }
  WaitForAllRanks(*parent);
  *communicator = nullptr;
  if (color == kNoColor) return kSuccess;
  std::ranges::sort(members);
  const auto own = std::ranges::find(members, parent->rank,
                                     [](const auto& member) { return std::get<1>(member); });
  return ncclCommInitRank(communicator, static_cast<int>(members.size()),
                          std::get<2>(members.front()), static_cast<int>(own - members.begin()));
}

int ncclCommFinalize() { return kSuccess; }
int ncclCommDestroy(const Communicator* communicator) {
  communicator->memory.Free();
  delete communicator;
  return kSuccess;
}
int ncclCommAbort(Communicator* communicator) {
  const std::lock_guard lock(registration_table.mutex);
  communicator->registrations.clear();
  communicator->launch_counts[communicator->rank] = UINT64_MAX;
  return kSuccess;
}

int ncclCommRegister(Communicator* communicator, void* buffer, std::size_t bytes, void** handle) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer);
  const std::lock_guard lock(registration_table.mutex);
  std::shared_ptr<RegisteredBuffer> registered = registration_table.buffers[address].lock();
  if (registered == nullptr) registered = std::make_shared<RegisteredBuffer>(address, bytes);
  registration_table.buffers[address] = registered;
  *handle = &communicator->registrations.emplace_back(std::move(registered));
  return kSuccess;
}
int ncclCommDeregister(Communicator* communicator, void* handle) {
  const std::lock_guard lock(registration_table.mutex);
  const auto has_handle = [&](const auto& registration) { return &registration == handle; };
  return communicator->registrations.remove_if(has_handle) > 0 ? kSuccess : kInvalidArgument;
}

int ncclCommGetAsyncError(const Communicator* /*communicator*/, int* status) {
  return *status = kSuccess;
}
int ncclCommCount(const Communicator* communicator, int* count) {
  *count = static_cast<int>(communicator->launch_counts.size());
  return kSuccess;
}
int ncclCommUserRank(const Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}
int ncclGroupStart() { return kSuccess; }
int ncclGroupEnd() { return kSuccess; }

int ncclAllReduce(const char* source, char* destination, std::size_t count, int type,
                  int /*operation*/, Communicator* communicator, CUstream stream) {
  return LaunchCollective(*communicator, stream, source, destination, GetByteCount(count, type));
}
int ncclReduce(const char* source, char* destination, std::size_t count, int type,
               int /*operation*/, int /*root*/, Communicator* communicator, CUstream stream) {
  return LaunchCollective(*communicator, stream, source, destination, GetByteCount(count, type));
}
int ncclBroadcast(const char* source, char* destination, std::size_t count, int type, int /*root*/,
                  Communicator* communicator, CUstream stream) {
  return LaunchCollective(*communicator, stream, source, destination, GetByteCount(count, type));
}
int ncclBcast(char* buffer, std::size_t count, int type, int root, Communicator* communicator,
              CUstream stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}
int ncclAllGather(const char* source, char* destination, std::size_t count, int type,
                  Communicator* communicator, CUstream stream) {
  return LaunchCollective(*communicator, stream, source, destination, GetByteCount(count, type),
                          communicator->launch_counts.size());
}
int ncclReduceScatter(const char* source, char* destination, std::size_t count, int type,
                      int /*operation*/, Communicator* communicator, CUstream stream) {
  const std::size_t bytes = GetByteCount(count, type);
  return LaunchCollective(*communicator, stream, source + communicator->rank * bytes, destination,
                          bytes);
}
int ncclAlltoAll(const char* source, char* destination, std::size_t count, int type,
                 Communicator* communicator, CUstream stream) {
  return LaunchCollective(*communicator, stream, source, destination,
                          GetByteCount(count, type) * communicator->launch_counts.size());
}

}  // extern "C"

// clang-format off
MILLPOND_STUB(ncclAllGatherConfig) MILLPOND_STUB(ncclAllReduceConfig)
MILLPOND_STUB(ncclAlltoAllConfig) MILLPOND_STUB(ncclBroadcastConfig)
MILLPOND_STUB(ncclCommGetUniqueId)
MILLPOND_STUB(ncclCommGrow) MILLPOND_STUB(ncclCommInitAll)
MILLPOND_STUB(ncclCommInitRankScalable) MILLPOND_STUB(ncclCommMemStats)
MILLPOND_STUB(ncclCommResume) MILLPOND_STUB(ncclCommRevoke)
MILLPOND_STUB(ncclCommShrink) MILLPOND_STUB(ncclCommSuspend)
MILLPOND_STUB(ncclCommWindowDeregister) MILLPOND_STUB(ncclCommWindowRegister)
MILLPOND_STUB(ncclDevCommCreate) MILLPOND_STUB(ncclDevCommDestroy) MILLPOND_STUB(ncclGather)
MILLPOND_STUB(ncclGatherConfig) MILLPOND_STUB(ncclGetLsaMultimemDevicePointer)
MILLPOND_STUB(ncclGetMultimemDeviceLeInfo) MILLPOND_STUB(ncclGetPeerDeviceLeInfo)
MILLPOND_STUB(ncclGetPeerDevicePointer) MILLPOND_STUB(ncclGroupSimulateEnd)
MILLPOND_STUB(ncclMemAlloc) MILLPOND_STUB(ncclMemFree) MILLPOND_STUB(ncclPutSignal)
MILLPOND_STUB(ncclRecv) MILLPOND_STUB(ncclRedOpCreatePreMulSum)
MILLPOND_STUB(ncclRedOpDestroy) MILLPOND_STUB(ncclReduceConfig)
MILLPOND_STUB(ncclReduceScatterConfig) MILLPOND_STUB(ncclSend)
MILLPOND_STUB(ncclSetEncryption) MILLPOND_STUB(ncclSignal) MILLPOND_STUB(ncclWaitSignal)
MILLPOND_STUB(ncclWinGetUserPtr)
// clang-format on
}  // namespace millpond::emulator
