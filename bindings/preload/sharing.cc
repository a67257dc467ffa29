// Features that the driver provides for cuMemAlloc memory but not for cuMemMap memory: IPC, peer
// access and cross-device copies.
#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "allocator/base/mutex.h"
#include "allocator/driver/context.h"
#include "bindings/preload/synchronous_blocks.h"
#include "millpond/size.h"

namespace millpond::preload {
namespace {

// The contents of a CUipcMemHandle for a Millpond block.
struct IpcHandle {
  static constexpr std::array<char, 3> kMagic = {'M', 'p', 'd'};

  std::array<char, 3> magic = kMagic;
  std::uint8_t offset = 0;  // In units of kAlignment.
  std::array<char, 60> ticket{};
};

// As in the driver, a context that opens a handle again gets the same address.
class ImportTable {
 public:
  using Key = std::pair<const DeviceRecord*, std::string>;  // Device and ticket.

  static ImportTable& Get() {
    static ImportTable& table = *new ImportTable;
    return table;
  }

  // Returns 0 if the ticket is not imported.
  CUdeviceptr Reopen(const Key& key) {
    const internal::MutexLock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return 0;
    ++found->second.open_count;
    return found->second.address;
  }

  // If another thread has imported the ticket meanwhile, its mapping is used.
  CUdeviceptr Insert(const Key& key, const std::shared_ptr<void>& mapping, std::size_t offset) {
    const internal::MutexLock lock(mutex_);
    Entry& entry =
        entries_.emplace(key, Entry{mapping, ToAddress(mapping.get()) + offset}).first->second;
    ++entry.open_count;
    return entry.address;
  }

  // Returns false if `address` is not an import.
  bool Close(CUdeviceptr address) {
    std::shared_ptr<void> mapping;  // Its destructor waits for the device, so it outlives the lock.
    const internal::MutexLock lock(mutex_);
    const auto found = std::ranges::find(entries_, address,
                                         [](const auto& entry) { return entry.second.address; });
    if (found == entries_.end()) return false;
    if (--found->second.open_count == 0) mapping = entries_.extract(found).mapped().mapping;
    return true;
  }

 private:
  struct Entry {
    std::shared_ptr<void> mapping;
    CUdeviceptr address = 0;
    int open_count = 0;
  };

  internal::Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

#define MILLPOND_COPY_CALLS(X) \
  X(PointerGetAttribute, 4000) \
  X(MemcpyAsync, 4000) X(MemcpyPeerAsync, 4000) X(StreamSynchronize, 2000)

const auto& GetCopyApi() {
  static const auto calls = [] {
    struct {
      MILLPOND_COPY_CALLS(MILLPOND_DECLARE_CALL)
    } api;
    MILLPOND_COPY_CALLS(MILLPOND_LOAD_CALL)
    return api;
  }();
  return calls;
}

// Returns null for host memory.
CUcontext FindOwningContext(CUdeviceptr pointer) {
  unsigned type = 0;
  CUdevice device = 0;
  GetCopyApi().PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer);
  GetCopyApi().PointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer);
  return type == CU_MEMORYTYPE_DEVICE ? GetDeviceRecord(device).context : nullptr;
}

}  // namespace

CUresult ExportBlock(Call& call, CUipcMemHandle* handle, CUdeviceptr pointer) {
  std::optional<SynchronousBlock> synchronous_block = FindSynchronousBlockContaining(pointer);
  // An adapter's block also replaces a cuMemAlloc allocation, so it must be exportable.
  if (DeviceRecord* owner = synchronous_block ? nullptr : FindOwningDevice(pointer)) {
    synchronous_block = {pointer, 0, ToPointer(pointer), owner};
  }
  if (!synchronous_block || handle == nullptr) return call.Forward();
  IpcHandle ipc_handle{
      .offset = static_cast<std::uint8_t>(
          (synchronous_block->address - ToAddress(synchronous_block->block)) / kAlignment)};
  const std::string ticket = synchronous_block->record->pool.Export(synchronous_block->block);
  if (ticket.size() >= ipc_handle.ticket.size()) return CUDA_ERROR_NOT_SUPPORTED;
  std::ranges::copy(ticket, ipc_handle.ticket.begin());
  *handle = std::bit_cast<CUipcMemHandle>(ipc_handle);
  return CUDA_SUCCESS;
}

CUresult ImportBlock(Call& call, CUdeviceptr* pointer, CUipcMemHandle handle, unsigned /*flags*/) {
  auto ipc_handle = std::bit_cast<IpcHandle>(handle);
  if (ipc_handle.magic != IpcHandle::kMagic || pointer == nullptr) return call.Forward();
  DeviceRecord* record = FindCurrentDevice();
  if (record == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  ipc_handle.ticket.back() = 0;
  const ImportTable::Key key(record, ipc_handle.ticket.data());
  ImportTable& imports = ImportTable::Get();
  CUdeviceptr address = imports.Reopen(key);
  if (address == 0) {
    // This waits for the exporter, so no lock is held.
    const std::shared_ptr<void> mapping = record->pool.Import(key.second);
    address = imports.Insert(key, mapping, ipc_handle.offset * kAlignment);
  }
  *pointer = address;
  return CUDA_SUCCESS;
}

CUresult CloseImport(Call& call, CUdeviceptr pointer) {
  return ImportTable::Get().Close(pointer) ? CUDA_SUCCESS : call.Forward();
}

CUresult EnablePeerAccess(Call& call, CUcontext owner, unsigned /*flags*/) {
  const CUresult result = call.Forward();
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return result;
  if (DeviceRecord* record = FindDeviceByContext(owner))
    GrantPeerAccess(*record, Device::Current().ordinal());
  return result;
}

// cuMemAlloc memory can be copied on any device's stream, with or without peer access.
CUresult CopyAcrossDevices(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, Stream stream) {
  const auto is_on_other_device = [&](CUdeviceptr pointer) {
    const std::optional<SynchronousBlock> synchronous_block =
        FindSynchronousBlockContaining(pointer);
    return synchronous_block &&
           bytes <= synchronous_block->address + synchronous_block->size - pointer &&
           synchronous_block->record->context != GetCurrentContext();
  };
  if (!is_on_other_device(to) && !is_on_other_device(from)) return CUDA_ERROR_INVALID_VALUE;
  CUcontext target = FindOwningContext(to);
  CUcontext source = FindOwningContext(from);
  if (target != nullptr && source != nullptr) {
    return GetCopyApi().MemcpyPeerAsync(to, target, from, source, bytes, stream.handle());
  }
  if (const CUresult result = GetCopyApi().StreamSynchronize(stream.handle())) return result;
  const internal::ContextScope scope(target != nullptr ? target : source);
  const CUresult result = GetCopyApi().MemcpyAsync(to, from, bytes, CU_STREAM_PER_THREAD);
  return result != CUDA_SUCCESS ? result : GetCopyApi().StreamSynchronize(CU_STREAM_PER_THREAD);
}

}  // namespace millpond::preload
