#include "bench/testbed/testbed.h"

namespace millpond::bench {
namespace {

class EmulatedTestbed final : public Testbed {
 public:
  EmulatedTestbed() : Testbed([](bool counts) { return emulator::Load().SetCounting(counts); }) {}

  void ReadBlock(const Block& block, CUstream stream) override {
    emulator_.Launch(stream, {AddressOf(block.pointer), block.bytes, /*writes=*/false});
  }
  void EndBlock(const Block& block) override {
    emulator_.EndBlock(AddressOf(block.pointer), block.bytes);
  }
  // No emulated work completes until the clock advances or the host synchronizes.
  void StallStream(CUstream stream) override { emulator_.Launch(stream, {}); }

  std::atomic<std::uint64_t>& clock() override { return emulator_.clock(); }
  std::size_t GetPeakHeldBytes() override { return emulator_.ReadUsage(0).peak_held_bytes; }
  std::size_t GetPeakAddressBytes() override { return emulator_.ReadUsage(0).peak_reserved_bytes; }
  std::optional<emulator::Counts> ReadCounts() override { return emulator_.ReadCounts(); }

  ViolationSummary TakeViolations() override {
    ViolationSummary summary{emulator_.CountViolations()};
    for (const emulator::Violation& violation : emulator_.TakeViolations()) {
      summary.examples.push_back(violation.description);
    }
    return summary;
  }

 private:
  void WriteBlock(const Block& block, CUstream stream) override {
    emulator_.BeginBlock(AddressOf(block.pointer), block.bytes);
    emulator_.Launch(stream, {AddressOf(block.pointer), block.bytes, /*writes=*/true});
  }

  emulator::Emulator& emulator_ = emulator::Load();
};

}  // namespace

std::unique_ptr<Testbed> Testbed::CreateEmulated(const emulator::Config& config) {
  emulator::Load().Reset(config);
  return std::make_unique<EmulatedTestbed>();
}

}  // namespace millpond::bench
