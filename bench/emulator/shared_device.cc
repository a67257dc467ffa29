#include "bench/emulator/shared_device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string_view>
#include <system_error>
#include <utility>

namespace millpond::emulator {
namespace {

std::string GetDescriptorDirectory() { return "/proc/" + std::to_string(getpid()) + "/fd/"; }

std::uint64_t GenerateMachineId() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>()(random);
}

std::uint64_t& GetMachineIdStorage() {
  static std::uint64_t id = GenerateMachineId();
  return id;
}

}  // namespace

std::uint64_t SharedDevice::GetMachineId() { return GetMachineIdStorage(); }

SharedDevice::SharedDevice(int file)
    : file_(file),
      layout_(static_cast<Layout*>(
          mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0))) {
  if (layout_ == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "Cannot map the emulated device");
  }
}

std::string SharedDevice::Create(const Config& config) {
  const int file = memfd_create("millpond-emulated-device", 0);
  const SharedDevice shared_device(ftruncate(file, sizeof(Layout)) == 0 ? file : -1);
  Layout& layout = *shared_device.layout_;
  layout.id = GenerateMachineId();
  layout.capacity = config.capacity;
  layout.lag = config.lag;
  layout.deadlock_milliseconds = config.deadlock_timeout.count();
  layout.device_count = config.devices;
  layout.virtual_memory = config.virtual_memory;
  layout.mapping_blocks = config.mapping_blocks;
  return GetDescriptorDirectory() + std::to_string(file);
}

SharedDevice::Totals SharedDevice::ReadTotals(const std::string& path) {
  const SharedDevice shared_device(std::stoi(path.substr(GetDescriptorDirectory().size())));
  return {shared_device.layout_->peak_bytes, shared_device.layout_->violation_count};
}

bool SharedDevice::IsCreator() {
  const char* path = std::getenv(kEnvironmentVariable);
  return path != nullptr && std::string_view(path).starts_with(GetDescriptorDirectory());
}

std::unique_ptr<SharedDevice> SharedDevice::Open(Config& config) {
  const char* path = std::getenv(kEnvironmentVariable);
  if (path == nullptr) return nullptr;
  const int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0 || lseek(file, 0, SEEK_END) != sizeof(Layout)) {
    std::fputs("Millpond emulator: no device, because the `millpond run` command has exited.\n",
               stderr);
    config.devices = 0;
    return nullptr;
  }
  std::unique_ptr<SharedDevice> shared_device(new SharedDevice(file));
  const Layout& layout = *shared_device->layout_;
  GetMachineIdStorage() = layout.id;
  config.capacity = layout.capacity;
  config.lag = layout.lag;
  config.deadlock_timeout = std::chrono::milliseconds(layout.deadlock_milliseconds);
  config.devices = layout.device_count;
  config.virtual_memory = layout.virtual_memory;
  config.mapping_blocks = layout.mapping_blocks;
  config.runs_a_program = true;
  return shared_device;
}

bool SharedDevice::RunLockCommand(int command, std::size_t slot) const {
  struct flock lock {
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(slot), .l_len = 1
  };
  return fcntl(file_, command, &lock) == 0 && lock.l_type != F_UNLCK;
}

void SharedDevice::PublishUsage(int device, std::size_t bytes) {
  // A forked child shares its parent's open file description, whose locks neither of them can see.
  if (own_slot_ == nullptr && bytes > 0) {
    const std::string path = "/proc/self/fd/" + std::to_string(file_);
    if (const int file = open(path.c_str(), O_RDWR | O_CLOEXEC); file >= 0)
      close(std::exchange(file_, file));
  }
  for (std::size_t i = 0; own_slot_ == nullptr && bytes > 0 && i < kMaxProcessCount; ++i) {
    if (!RunLockCommand(F_OFD_SETLK, i)) continue;
    own_slot_ = &layout_->slots.at(i);
    for (auto& stale_bytes : own_slot_->bytes) stale_bytes = 0;
    own_slot_->pid = getpid();
  }
  if (own_slot_ == nullptr || own_slot_->bytes.at(device) == bytes) return;
  if (own_slot_->bytes.at(device).exchange(bytes) < bytes) UpdatePeak(device, bytes);
}

void SharedDevice::UpdatePeak(int device, std::size_t own_bytes) {
  std::size_t used_bytes = own_bytes;
  for (const ProcessUsage& other : ListOtherProcesses(device)) used_bytes += other.bytes;
  std::size_t peak_bytes = layout_->peak_bytes;
  while (peak_bytes < used_bytes &&
         !layout_->peak_bytes.compare_exchange_weak(peak_bytes, used_bytes)) {
  }
}

std::vector<ProcessUsage> SharedDevice::ListOtherProcesses(int device) const {
  std::vector<ProcessUsage> others;
  for (std::size_t i = 0; i < kMaxProcessCount; ++i) {
    const Slot& slot = layout_->slots.at(i);
    // Slots are claimed in index order. A locked slot has pid 0 only during its first claim.
    if (slot.pid == 0 && !RunLockCommand(F_OFD_GETLK, i)) break;
    const std::size_t bytes = slot.bytes.at(device);
    if (&slot != own_slot_ && bytes > 0 && RunLockCommand(F_OFD_GETLK, i))
      others.push_back({slot.pid, bytes});
  }
  return others;
}

}  // namespace millpond::emulator
