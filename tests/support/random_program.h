#pragma once

#include <functional>
#include <random>

#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {

// Returns a number in [0, bound), derived from a seed or from a fuzzer's input.
using RandomSource = std::function<std::size_t(std::size_t bound)>;

inline RandomSource MakeSeededSource(std::uint64_t seed) {
  return [random = std::mt19937_64(seed)](std::size_t bound) mutable { return random() % bound; };
}

// A device and a memory-limited pool for random programs. The emulator detects races and overlaps.
class RandomProgramFixture : public Fixture {
 public:
  static constexpr std::size_t kLimit = 512 * kMiB;

  // `seed` selects the device configuration and the pool options.
  void StartScenario(std::uint64_t seed, int thread_count);
  // Makes one single-threaded program also use tags, Suspend and `host_overflow`. A smaller limit
  // and smaller blocks keep the copies short.
  void EnableHostMemory();
  // Call it after destroying the programs. Checks that the pool never exceeded kLimit, and that it
  // releases all memory.
  void FinishScenario();

 private:
  friend class RandomProgram;

  bool is_single_threaded_ = true;
  std::atomic<int> program_count_ = 0;
  bool uses_graphs_ = false;
  bool has_peer_ = false;
  bool uses_host_memory_ = false;
  std::size_t limit_bytes_ = kLimit;
};

// A random, valid sequence of pool calls on one thread. `allocations_` is the reference model
// against which the pool is checked.
class RandomProgram {
 public:
  RandomProgram(RandomProgramFixture& fixture, RandomSource random_source);
  RandomProgram(const RandomProgram&) = delete;
  RandomProgram& operator=(const RandomProgram&) = delete;
  ~RandomProgram();

  void RunStep();

 private:
  struct StreamSlot {
    CUstream stream = nullptr;
    Registration attachment;
    bool is_attached = false;
  };
  enum class Kind { kStreamOrdered, kBound, kForAnyStream, kOnPeer };
  struct Allocation {
    Block block;
    CUstream stream = nullptr;
    Kind kind = Kind::kStreamOrdered;
    std::string tag;
    std::vector<CUstream> using_streams;
  };

  Pool& pool() { return fixture_.pool(); }
  Testbed& testbed() { return fixture_.testbed(); }
  std::size_t GetRandomBelow(std::size_t bound) { return random_source_(bound); }
  CUstream PickStream() { return stream_slots_.at(GetRandomBelow(stream_slots_.size())).stream; }
  std::size_t PickSize();
  void RecreateStream(StreamSlot& slot);
  void RecreateRandomStream();

  void TrackBlock(void* pointer, std::size_t bytes, CUstream stream, Kind kind);
  void Allocate();
  void AllocateWithOtherMethod();
  void ExpectFailureIsJustified(std::size_t bytes);
  void UseRandomBlock();
  void Free(std::size_t index);
  void HandlePressure();
  void LaunchGraph(std::size_t graph);
  void RecaptureGraph();
  void VerifySnapshot();
  void SelectRandomTag();
  void SuspendAndResume();

  RandomProgramFixture& fixture_;
  RandomSource random_source_;
  bool omits_record_use_;
  std::thread::id thread_ = std::this_thread::get_id();
  int remaining_evictions_ = 0;  // Blocks that the next pressure callbacks may free.
  Registration on_pressure_;
  std::string tag_;
  Registration tag_scope_;
  std::optional<PrivatePool> private_pool_;
  GraphPool graph_pool_;
  std::optional<internal::Context> peer_;
  CUstream peer_stream_ = nullptr;
  // Graphs that share memory run on the first stream, and each other one on its own.
  std::array<CUstream, 4> launch_streams_{};
  std::array<std::unique_ptr<Capture>, 4> graphs_;
  std::array<StreamSlot, 5> stream_slots_;
  std::vector<Allocation> allocations_;
};

}  // namespace millpond::test
