// The device state that all processes under one `millpond run --emulate` share: a memory-mapped
// file with the configuration and each process's memory usage.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bench/emulator/emulator.h"

namespace millpond::emulator {

class SharedDevice {
 public:
  static constexpr const char* kEnvironmentVariable = "MILLPOND_EMULATED_CARD";
  static constexpr int kMaxDeviceCount = 16;

  // Creates the file and returns the value for kEnvironmentVariable. The path is valid until this
  // process exits, including across exec.
  static std::string Create(const Config& config);
  // Opens the file and copies its settings to `config`. Returns null if kEnvironmentVariable is
  // unset or the file no longer exists.
  static std::unique_ptr<SharedDevice> Open(Config& config);

  struct Totals {
    std::size_t peak_bytes = 0;  // Of all processes together, on the fullest device.
    std::uint64_t violation_count = 0;
  };
  // `path` is a result of Create in this process.
  static Totals ReadTotals(const std::string& path);

  // Equal in exactly those processes that share device memory.
  static std::uint64_t GetMachineId();

  // Whether this process called Create, before any exec.
  static bool IsCreator();

  // The total over all processes.
  std::atomic<std::uint64_t>& violation_count() { return layout_->violation_count; }

  void PublishUsage(int device, std::size_t bytes);
  // Omits processes that have exited.
  std::vector<ProcessUsage> ListOtherProcesses(int device) const;

 private:
  static constexpr std::size_t kMaxProcessCount = 1024;
  struct Slot {
    std::atomic<int> pid;
    std::array<std::atomic<std::size_t>, kMaxDeviceCount> bytes;
  };
  struct Layout {
    std::uint64_t id;
    std::size_t capacity;
    std::uint64_t lag;
    std::int64_t deadlock_milliseconds;
    int device_count;
    VirtualMemory virtual_memory;
    bool mapping_blocks;
    std::atomic<std::uint64_t> violation_count;
    std::atomic<std::size_t> peak_bytes;
    std::array<Slot, kMaxProcessCount> slots;
  };

  explicit SharedDevice(int file);
  // Runs fcntl `command` on the byte at offset `slot`, and returns whether it is locked. A process
  // locks its slot's byte, and the kernel unlocks it when the process exits.
  bool RunLockCommand(int command, std::size_t slot) const;

  void UpdatePeak(int device, std::size_t own_bytes);

  int file_;
  Layout* layout_;
  Slot* own_slot_ = nullptr;
};

}  // namespace millpond::emulator
