#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "bench/emulator/contents.h"
#include "bench/emulator/scheduler.h"
#include "bench/emulator/shared_device.h"
#include "bench/emulator/violation_log.h"

namespace millpond::emulator {

using Address = std::uintptr_t;
inline constexpr std::size_t kGranularity = std::size_t{2} << 20;
inline constexpr Address kFirstAddress = Address{1} << 48;  // Above every host address.
inline bool IsOnDevice(Address address) { return address >= kFirstAddress; }

struct EmulatedDevice {
  Usage usage;
  std::size_t other_process_bytes = 0;
  int context_reference_count = 0;
  unsigned context_flags = 0;
  CUresult sticky_error = CUDA_SUCCESS;
  bool has_convolution_kernels = false;
  CUmemoryPool default_pool = nullptr;
  CUmemoryPool current_pool = nullptr;
  std::set<int> peers;  // Devices that can access its cuMemAlloc allocations.
};

inline constexpr int kHost = -1;
inline constexpr int kFabricHandleType = 8;  // CUDA 12.0's header lacks the enumerator.

// One physical allocation, owned jointly by its handles and mappings.
struct PhysicalAllocation {
  PhysicalAllocation(EmulatedDevice& owner, int ordinal, std::size_t bytes);
  PhysicalAllocation(const PhysicalAllocation&) = delete;
  PhysicalAllocation& operator=(const PhysicalAllocation&) = delete;
  ~PhysicalAllocation() { device_state.usage.held_bytes -= size; }

  EmulatedDevice& device_state;
  int device;
  std::size_t size;
  CUmemAllocationProp properties{};   // As passed to cuMemCreate.
  std::shared_ptr<void> pool_charge;  // Its deleter updates the memory pool's attributes.

  Contents contents{size};

  // RaceDetector state, keyed by offset.
  struct AccessHistory {
    std::size_t end = 0;
    QueuePosition write;
    std::vector<QueuePosition> reads;
  };
  std::map<std::size_t, AccessHistory> histories;
  std::map<std::size_t, std::size_t> block_ends;
  // A queue's latest access, and its latest access through a different address.
  struct QueueAccess {
    QueuePosition latest;
    Address address = 0;
    QueuePosition latest_aliased;
  };
  std::vector<QueueAccess> queue_accesses;
  std::size_t allocated_block_count = 0;
};

struct Mapping {
  Address address = 0;
  std::size_t size = 0;
  std::shared_ptr<PhysicalAllocation> physical;
  bool is_allocation = false;
  std::set<int> accessible_devices;
  int pinning_device = 0;  // For pinned host memory, the device of the context that pinned it.

  bool IsAccessibleTo(int device) const;

  // RaceDetector state.
  std::vector<QueuePosition> work;  // The latest access of each queue.
  std::size_t allocated_block_count = 0;
};

// Virtual addresses and physical memory, as cuda.h specifies them. Methods throw DriverError on
// failure.
class Memory {
 public:
  Memory(const Config& config, ViolationLog& violations, std::unique_ptr<SharedDevice> shared);

  EmulatedDevice& GetDevice(int device);
  std::size_t GetFreeBytes(int device);
  std::size_t GetProcessBytes(int device);
  std::vector<ProcessUsage> ListOtherProcesses(int device);
  // Throws CUDA_ERROR_OUT_OF_MEMORY unless `bytes` are free. Otherwise publishes them as used to
  // other processes.
  void RequireFreeBytes(int device, std::size_t bytes);
  void PublishUsage();
  std::size_t reserved_bytes() const { return reserved_bytes_; }
  std::size_t peak_reserved_bytes() const { return peak_reserved_bytes_; }

  Address Allocate(int device, std::size_t bytes);
  Address MapAllocation(std::shared_ptr<PhysicalAllocation> physical, std::size_t bytes);
  std::shared_ptr<PhysicalAllocation> CreateUncharged(int device, std::size_t size);
  // Imports memory that stays charged to the exporting process. Takes ownership of `file`.
  std::shared_ptr<PhysicalAllocation> Import(int device, int file);
  const Mapping* Find(Address address) const;
  Mapping& FindAllocation(Address address);
  const Mapping& GetMapping(Address address) const;
  // The start and size of the mapping's reservation, or of the mapping itself if it has none.
  std::pair<Address, std::size_t> GetAddressRange(const Mapping& mapping) const;

  bool IsReservedButUnmapped(Address address) const;
  void ReportUnmappedAccess(Address address);

  void AddPinned(Address address, std::size_t bytes, int device);
  bool IsPinned(Address address) const;
  std::size_t pinned_bytes() const { return host_.usage.held_bytes; }

  Address Reserve(std::size_t size, std::size_t alignment);
  void FreeReservation(Address address, std::size_t size);
  CUmemGenericAllocationHandle Create(int device, std::size_t size,
                                      const CUmemAllocationProp& properties);
  CUmemGenericAllocationHandle AddHandle(std::shared_ptr<PhysicalAllocation> physical);
  std::shared_ptr<PhysicalAllocation> GetAllocation(CUmemGenericAllocationHandle handle);
  void Release(CUmemGenericAllocationHandle handle);
  void Map(Address address, std::size_t size, std::size_t offset,
           CUmemGenericAllocationHandle handle);
  // Returns the mappings that cover exactly [address, address + size).
  std::vector<Mapping*> FindMappings(Address address, std::size_t size, const char* call);
  void Remove(Mapping& mapping);
  void RemoveAllocations(int device);

  // Calls `visit(mapping, offset, end)` for each mapping in the range. Reports a violation and
  // returns false at the first unmapped address.
  template <typename Visitor>
  bool ForEachMapping(Address address, std::size_t bytes, const Visitor& visit) {
    auto it = FindNearestMapping(address);
    for (const Address end = address + bytes; address < end;) {
      if (it == mappings_.end() || address < it->first || address >= it->first + it->second.size) {
        ReportUnmappedAccess(address);
        return false;
      }
      const Address stop = std::min(end, it->first + it->second.size);
      visit(it->second, address - it->first, stop - it->first);
      address = stop;
      if (address < end) ++it;
    }
    return true;
  }

  // Access the contents of device or host memory. Throw DriverError for an unmapped device range.
  bool IsUnwritten(Address address, std::size_t bytes);
  void Read(Address address, std::span<std::byte> bytes);
  void Write(Address address, std::span<const std::byte> bytes);
  void Clear(Address address, std::size_t bytes);
  void DiscardContents();

 private:
  std::shared_ptr<PhysicalAllocation> AllocatePhysical(int device, std::size_t size);
  Address AddRange(std::size_t size, std::size_t alignment);
  void AddMapping(Mapping mapping);
  // Returns the last mapping that starts at or before `address`, or else the first mapping.
  std::map<Address, Mapping>::iterator FindNearestMapping(Address address);

  const Config& config_;
  ViolationLog& violations_;
  std::vector<EmulatedDevice> devices_;
  EmulatedDevice host_;
  EmulatedDevice uncharged_;
  std::unique_ptr<SharedDevice> shared_;
  std::vector<std::weak_ptr<PhysicalAllocation>> written_;
  std::size_t written_bytes_ = 0;
  std::map<Address, std::size_t> ranges_;
  std::size_t reserved_bytes_ = 0;
  std::size_t peak_reserved_bytes_ = 0;
  std::map<Address, Mapping> mappings_;
  std::map<Address, Mapping>::iterator cached_mapping_ = mappings_.end();
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<PhysicalAllocation>> handles_;
  CUmemGenericAllocationHandle last_handle_ = 0;
};

}  // namespace millpond::emulator
