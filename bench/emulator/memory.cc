#include "bench/emulator/memory.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace millpond::emulator {
namespace {

constexpr std::size_t kSmallAlignment = 512;
// Stored contents are discarded beyond this size, which bounds host memory use.
constexpr std::size_t kMaxStoredBytes = std::size_t{1} << 30;

std::size_t RoundUp(std::size_t bytes, std::size_t alignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

std::size_t GetAlignment(std::size_t bytes) {
  return bytes >= kGranularity / 2 ? kGranularity : kSmallAlignment;
}

}  // namespace

PhysicalAllocation::PhysicalAllocation(EmulatedDevice& owner, int ordinal, std::size_t bytes)
    : device_state(owner), device(ordinal), size(bytes) {
  device_state.usage.held_bytes += size;
  device_state.usage.peak_held_bytes =
      std::max(device_state.usage.peak_held_bytes, device_state.usage.held_bytes);
}

bool Mapping::IsAccessibleTo(int device) const {
  if (!is_allocation) return accessible_devices.contains(device);
  return physical->device == device || physical->device == kHost ||
         physical->device_state.peers.contains(device);
}

Memory::Memory(const Config& config, ViolationLog& violations, std::unique_ptr<SharedDevice> shared)
    : config_(config),
      violations_(violations),
      devices_(config.devices),
      shared_(std::move(shared)) {}

EmulatedDevice& Memory::GetDevice(int device) {
  Require(device >= 0 && device < config_.devices, CUDA_ERROR_INVALID_DEVICE);
  return devices_[device];
}

std::size_t Memory::GetProcessBytes(int device) {
  const EmulatedDevice& state = GetDevice(device);
  return state.usage.held_bytes + state.usage.library_bytes +
         (state.context_reference_count > 0 ? config_.context_bytes : 0);
}

std::vector<ProcessUsage> Memory::ListOtherProcesses(int device) {
  GetDevice(device);
  return shared_ != nullptr ? shared_->ListOtherProcesses(device) : std::vector<ProcessUsage>();
}

std::size_t Memory::GetFreeBytes(int device) {
  std::size_t used_bytes = GetProcessBytes(device) + GetDevice(device).other_process_bytes;
  for (const ProcessUsage& other : ListOtherProcesses(device)) used_bytes += other.bytes;
  return config_.capacity - std::min(used_bytes, config_.capacity);
}

void Memory::PublishUsage() {
  if (shared_ == nullptr) return;
  for (int device = 0; device < config_.devices; ++device)
    shared_->PublishUsage(device, GetProcessBytes(device));
}

// Checks again after publishing: two concurrent processes may both fail, but cannot both succeed
// beyond the capacity.
void Memory::RequireFreeBytes(int device, std::size_t bytes) {
  Require(bytes <= GetFreeBytes(device), CUDA_ERROR_OUT_OF_MEMORY);
  if (shared_ == nullptr) return;
  shared_->PublishUsage(device, GetProcessBytes(device) + bytes);
  Require(bytes <= GetFreeBytes(device), CUDA_ERROR_OUT_OF_MEMORY);
}

std::shared_ptr<PhysicalAllocation> Memory::CreateUncharged(int device, std::size_t size) {
  Require(size > 0 && size < kFirstAddress);
  return std::make_shared<PhysicalAllocation>(uncharged_, device, size);
}

std::shared_ptr<PhysicalAllocation> Memory::Import(int device, int file) {
  Require(file >= 0);
  auto physical = CreateUncharged(device, lseek(file, 0, SEEK_END));
  physical->contents.AdoptFile(file);
  return physical;
}

std::shared_ptr<PhysicalAllocation> Memory::AllocatePhysical(int device, std::size_t size) {
  if (device == kHost) {
    Require(size < kFirstAddress && size <= config_.pinned_capacity - pinned_bytes(),
            CUDA_ERROR_OUT_OF_MEMORY);
    return std::make_shared<PhysicalAllocation>(host_, kHost, size);
  }
  if (!config_.spills_to_host) RequireFreeBytes(device, size);
  return std::make_shared<PhysicalAllocation>(GetDevice(device), device, size);
}

// Ranges can be adjacent and addresses are reused, as on a real device.
Address Memory::AddRange(std::size_t size, std::size_t alignment) {
  const Address top =
      ranges_.empty() ? kFirstAddress : ranges_.rbegin()->first + ranges_.rbegin()->second;
  return ranges_.emplace(RoundUp(top, alignment), size).first->first;
}

void Memory::AddMapping(Mapping mapping) { mappings_.emplace(mapping.address, std::move(mapping)); }

Address Memory::Allocate(int device, std::size_t bytes) {
  Require(bytes > 0);
  Require(bytes < kFirstAddress, CUDA_ERROR_OUT_OF_MEMORY);
  return MapAllocation(AllocatePhysical(device, RoundUp(bytes, GetAlignment(bytes))), bytes);
}

Address Memory::MapAllocation(std::shared_ptr<PhysicalAllocation> physical, std::size_t bytes) {
  const Address address = AddRange(physical->size, GetAlignment(bytes));
  AddMapping({address, bytes, std::move(physical), /*is_allocation=*/true});
  return address;
}

Mapping& Memory::FindAllocation(Address address) {
  const auto found = mappings_.find(address);
  if (found == mappings_.end() || !found->second.is_allocation) {
    violations_.ReportAndThrow(ViolationKind::kInvalidHandle, CUDA_ERROR_INVALID_VALUE,
                               "cuMemFree of ", AsPointer(address), ", which is not an allocation");
  }
  return found->second;
}

const Mapping* Memory::Find(Address address) const {
  const auto next = mappings_.upper_bound(address);
  if (next == mappings_.begin()) return nullptr;
  const Mapping& mapping = std::prev(next)->second;
  return address < mapping.address + mapping.size ? &mapping : nullptr;
}

const Mapping& Memory::GetMapping(Address address) const {
  const Mapping* mapping = Find(address);
  if (mapping == nullptr) throw DriverError{CUDA_ERROR_INVALID_VALUE};
  return *mapping;
}

std::pair<Address, std::size_t> Memory::GetAddressRange(const Mapping& mapping) const {
  if (mapping.is_allocation) return {mapping.address, mapping.size};
  return *std::prev(ranges_.upper_bound(mapping.address));
}

bool Memory::IsReservedButUnmapped(Address address) const {
  const auto next = ranges_.upper_bound(address);
  if (next == ranges_.begin()) return false;
  const auto [start, size] = *std::prev(next);
  const Mapping* first = Find(start);
  return address - start < size && (first == nullptr || !first->is_allocation) &&
         Find(address) == nullptr;
}

void Memory::ReportUnmappedAccess(Address address) {
  violations_.Report(ViolationKind::kBadAddress, AsPointer(address), " is accessed but not mapped",
                     IsReservedButUnmapped(address) ? ": its page is suspended or released" : "");
}

void Memory::AddPinned(Address address, std::size_t bytes, int device) {
  AddMapping({address, bytes, AllocatePhysical(kHost, bytes),
              /*is_allocation=*/true, /*accessible_devices=*/{}, device});
}

bool Memory::IsPinned(Address address) const {
  return address < kFirstAddress && Find(address) != nullptr;
}

Address Memory::Reserve(std::size_t size, std::size_t alignment) {
  Require(size > 0 && size % kGranularity == 0 && (alignment & (alignment - 1)) == 0);
  Require(size <= config_.max_reservation_bytes && size <= kFirstAddress - reserved_bytes_,
          CUDA_ERROR_OUT_OF_MEMORY);
  reserved_bytes_ += size;
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
  return AddRange(size, std::max(alignment, kGranularity));
}

void Memory::FreeReservation(Address address, std::size_t size) {
  const auto range = ranges_.find(address);
  if (range == ranges_.end() || range->second != size ||
      mappings_.lower_bound(address) != mappings_.lower_bound(address + size)) {
    violations_.ReportAndThrow(ViolationKind::kIllegalCall, CUDA_ERROR_INVALID_VALUE,
                               "cuMemAddressFree of ", AsPointer(address),
                               ", which is not a whole, unmapped reservation");
  }
  reserved_bytes_ -= size;
  ranges_.erase(range);
}

CUmemGenericAllocationHandle Memory::Create(int device, std::size_t size,
                                            const CUmemAllocationProp& properties) {
  Require(size > 0 && size % kGranularity == 0);
  std::shared_ptr<PhysicalAllocation> physical = AllocatePhysical(device, size);
  physical->properties = properties;
  return AddHandle(std::move(physical));
}

CUmemGenericAllocationHandle Memory::AddHandle(std::shared_ptr<PhysicalAllocation> physical) {
  handles_.emplace(++last_handle_, std::move(physical));
  return last_handle_;
}

std::shared_ptr<PhysicalAllocation> Memory::GetAllocation(CUmemGenericAllocationHandle handle) {
  const auto found = handles_.find(handle);
  if (found == handles_.end()) {
    violations_.ReportAndThrow(ViolationKind::kInvalidHandle, CUDA_ERROR_INVALID_VALUE,
                               "memory handle ", handle, " is used after its release");
  }
  return found->second;
}

void Memory::Release(CUmemGenericAllocationHandle handle) {
  GetAllocation(handle);
  handles_.erase(handle);
}

void Memory::Map(Address address, std::size_t size, std::size_t offset,
                 CUmemGenericAllocationHandle handle) {
  std::shared_ptr<PhysicalAllocation> physical = GetAllocation(handle);
  if (offset != 0 || size < physical->size) {
    violations_.ReportAndThrow(ViolationKind::kIllegalCall, CUDA_ERROR_NOT_SUPPORTED,
                               "cuMemMap with size=", size, " and offset=", offset,
                               " maps only part of a handle of ", physical->size, " bytes");
  }
  const auto range = ranges_.upper_bound(address);
  const auto next = mappings_.lower_bound(address + size);
  const bool is_reserved = range != ranges_.begin() &&
                           std::prev(range)->first + std::prev(range)->second >= address + size;
  const bool is_mapped =
      next != mappings_.begin() && std::prev(next)->first + std::prev(next)->second.size > address;
  if (!is_reserved || is_mapped || address % kGranularity != 0 || size != physical->size) {
    violations_.ReportAndThrow(ViolationKind::kIllegalCall, CUDA_ERROR_INVALID_VALUE,
                               "cuMemMap at ", AsPointer(address),
                               " needs a whole handle and a reserved, aligned, unmapped range");
  }
  AddMapping({address, size, std::move(physical)});
}

std::vector<Mapping*> Memory::FindMappings(Address address, std::size_t size, const char* call) {
  std::vector<Mapping*> found;
  Address next = address;
  for (auto it = mappings_.find(address); it != mappings_.end() && it->first == next &&
                                          next < address + size && !it->second.is_allocation;
       ++it) {
    found.push_back(&it->second);
    next += it->second.size;
  }
  if (size == 0 || next != address + size) {
    violations_.ReportAndThrow(ViolationKind::kIllegalCall, CUDA_ERROR_INVALID_VALUE, call, " at ",
                               AsPointer(address), " does not cover whole mappings");
  }
  return found;
}

void Memory::Remove(Mapping& mapping) {
  cached_mapping_ = mappings_.end();
  mapping.physical->allocated_block_count -= mapping.allocated_block_count;
  if (mapping.is_allocation) ranges_.erase(mapping.address);
  mappings_.erase(Address{mapping.address});
}

void Memory::RemoveAllocations(int device) {
  for (auto it = mappings_.begin(); it != mappings_.end();) {
    Mapping& mapping = it++->second;
    if (mapping.is_allocation && mapping.physical->device == device) Remove(mapping);
  }
}

std::map<Address, Mapping>::iterator Memory::FindNearestMapping(Address address) {
  if (cached_mapping_ != mappings_.end() &&
      address - cached_mapping_->first < cached_mapping_->second.size)
    return cached_mapping_;
  cached_mapping_ = mappings_.upper_bound(address);
  return cached_mapping_ == mappings_.begin() ? cached_mapping_ : --cached_mapping_;
}

bool Memory::IsUnwritten(Address address, std::size_t bytes) {
  bool is_unwritten = true;
  Require(
      ForEachMapping(address, bytes, [&](Mapping& mapping, std::size_t offset, std::size_t end) {
        is_unwritten &= mapping.physical->contents.IsUnwritten(offset, end);
      }));
  return is_unwritten;
}

void Memory::Read(Address address, std::span<std::byte> bytes) {
  if (!IsOnDevice(address)) {
    std::memcpy(bytes.data(), AsPointer(address), bytes.size());
    return;
  }
  Require(ForEachMapping(
      address, bytes.size(), [&](Mapping& mapping, std::size_t offset, std::size_t end) {
        mapping.physical->contents.Read(
            offset, bytes.subspan(mapping.address + offset - address, end - offset));
      }));
}

void Memory::Write(Address address, std::span<const std::byte> bytes) {
  if (!IsOnDevice(address)) {
    std::memcpy(reinterpret_cast<void*>(address), bytes.data(), bytes.size());
    return;
  }
  if (written_bytes_ > kMaxStoredBytes) DiscardContents();
  Require(ForEachMapping(
      address, bytes.size(), [&](Mapping& mapping, std::size_t offset, std::size_t end) {
        const std::size_t stored_bytes = mapping.physical->contents.Write(
            offset, bytes.subspan(mapping.address + offset - address, end - offset));
        if (!config_.runs_a_program) return;
        written_.push_back(mapping.physical);
        written_bytes_ += std::max(stored_bytes, kSmallAlignment);
      }));
}

void Memory::Clear(Address address, std::size_t bytes) {
  if (!IsOnDevice(address)) {
    std::memset(reinterpret_cast<void*>(address), 0, bytes);
    return;
  }
  Require(ForEachMapping(address, bytes, [](Mapping& mapping, std::size_t offset, std::size_t end) {
    mapping.physical->contents.Clear(offset, end);
  }));
}

void Memory::DiscardContents() {
  for (const auto& written : std::exchange(written_, {})) {
    if (const auto physical = written.lock()) physical->contents.Discard();
  }
  written_bytes_ = 0;
}

}  // namespace millpond::emulator
