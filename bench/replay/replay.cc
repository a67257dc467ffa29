#include "bench/replay/replay.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "millpond/error.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kRowsPerProgressReport = std::size_t{1} << 18;

// Issues a trace's allocations, frees and kernels, with the synchronization of a correct program.
class TraceReplayer {
 public:
  TraceReplayer(const Trace& trace, Testbed& testbed, const AllocatorConfig& allocator_config)
      : testbed_(testbed),
        streams_(testbed.AddStreams(trace.stream_count)),
        slots_(trace.slot_count),
        allocator_(MakeAllocator(allocator_config, streams_)) {}

  void ReplayRow(const Row& row) {
    ++testbed_.clock();
    if (row.op == Op::kStep) return;
    Slot& slot = slots_[row.slot];
    CUstream stream = streams_[row.stream];
    if (row.op == Op::kAlloc) {
      slot.block = testbed_.BeginBlock(allocator_->Allocate(row.bytes, stream), row.bytes, stream);
      slot.stream = stream;
      slot.write_event = row.is_shared ? testbed_.RecordEvent(stream) : nullptr;
      slot.is_live = true;
      return;
    }
    if (stream != slot.stream) testbed_.WaitEvent(stream, slot.write_event);
    testbed_.ReadBlock(slot.block, stream);
    if (row.op == Op::kFree) return Free(slot, stream);
    if (std::ranges::find(slot.use_streams, stream) == slot.use_streams.end())
      slot.use_streams.push_back(stream);
    allocator_->RecordUse(slot.block.pointer, stream);
  }

  // Some allocators do not release allocated blocks in their destructors.
  void FreeAll() {
    for (Slot& slot : slots_) {
      if (slot.is_live) Free(slot, slot.stream);
    }
  }

  Allocator& allocator() { return *allocator_; }
  const void* GetBlockPointer(const Row& row) const {
    return row.op == Op::kStep ? nullptr : slots_[row.slot].block.pointer;
  }

 private:
  struct Slot {
    Block block;
    CUstream stream = nullptr;
    CUevent write_event = nullptr;
    std::vector<CUstream> use_streams;
    bool is_live = false;
  };

  void Free(Slot& slot, CUstream stream) {
    for (CUstream use_stream : slot.use_streams) {
      testbed_.ReadBlock(slot.block, use_stream);
      if (!allocator_->TracksUses()) testbed_.OrderStreams(use_stream, stream);
    }
    if (stream != slot.stream &&
        allocator_->GetFreeOrdering() == Allocator::FreeOrdering::kAllocationStream) {
      testbed_.OrderStreams(stream, slot.stream);
    }
    if (slot.write_event != nullptr) testbed_.RecycleEvent(slot.write_event);
    testbed_.EndBlock(slot.block);
    allocator_->Free(slot.block.pointer, slot.block.bytes, stream);
    slot.use_streams.clear();
    slot.is_live = false;
  }

  Testbed& testbed_;
  std::vector<CUstream> streams_;
  std::vector<Slot> slots_;
  std::unique_ptr<Allocator> allocator_;
};

}  // namespace

std::unique_ptr<Testbed> Setup::MakeTestbed() const {
  if (!is_emulated) return Testbed::CreateReal(capacity);
  emulator::Config config = emulation;
  config.capacity = capacity.value_or(config.capacity);
  config.events_survive_reset = allocator.name.starts_with("torch");
  return Testbed::CreateEmulated(config);
}

RunRecorder::RunRecorder(Testbed& testbed, RunResult& run_result)
    : testbed_(testbed), run_result_(run_result) {
  run_result.device_name = Testbed::GetDeviceName();
}

void RunRecorder::RunAndRecordOutOfMemory(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
    run_result_.failure = error.what();
  }
}

std::optional<emulator::Counts> RunRecorder::ReadCounts(const Allocator* allocator) {
  const std::optional<emulator::Counts> counts = testbed_.ReadCounts();
  return counts || allocator == nullptr ? counts : allocator->ReadCounts();
}

void RunRecorder::RecordEnd(const Allocator* allocator) {
  run_result_.peak_held_bytes = testbed_.GetPeakHeldBytes();
  run_result_.peak_address_bytes = testbed_.GetPeakAddressBytes();
  run_result_.counts = ReadCounts(allocator);
  run_result_.ignores_streams =
      allocator != nullptr && allocator->GetFreeOrdering() == Allocator::FreeOrdering::kUnordered;
  if (!first_half_counts_) return;
  run_result_.second_half_memory_calls =
      run_result_.counts->memory_calls - first_half_counts_->memory_calls;
  run_result_.second_half_microseconds =
      run_result_.counts->modelled_microseconds - first_half_counts_->modelled_microseconds;
}

RunResult Replay(const Trace& trace, const Setup& setup, ReplayObserver* observer) {
  const std::unique_ptr<Testbed> testbed = setup.MakeTestbed();
  RunResult run_result;
  RunRecorder recorder(*testbed, run_result);
  std::optional<TraceReplayer> replayer;
  recorder.RunAndRecordOutOfMemory([&] {
    replayer.emplace(trace, *testbed, setup.allocator);
    for (std::size_t& row = run_result.rows_done; row < trace.rows.size(); ++row) {
      if (row == trace.second_half_row) recorder.RecordMidpoint(replayer->allocator());
      if ((row + 1) % kRowsPerProgressReport == 0) {
        setup.report_progress(absl::StrFormat("row %d of %d", row + 1, trace.rows.size()));
      }
      replayer->ReplayRow(trace.rows[row]);
      if (observer != nullptr) {
        observer->AfterRow(row, replayer->GetBlockPointer(trace.rows[row]), replayer->allocator());
      }
    }
  });
  recorder.RecordEnd(replayer ? &replayer->allocator() : nullptr);
  if (observer != nullptr && replayer && run_result.failure) {
    observer->AfterFailure(run_result.rows_done, replayer->allocator());
  }
  if (replayer) replayer->FreeAll();
  testbed->Synchronize();
  replayer.reset();
  run_result.violations = testbed->TakeViolations();
  return run_result;
}

}  // namespace millpond::bench
