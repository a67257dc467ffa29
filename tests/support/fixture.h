#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <thread>
#include <vector>

#include "bench/testbed/testbed.h"
#include "millpond/millpond.h"

namespace millpond::test {

using bench::AddressOf;
using bench::Block;
using bench::Driver;
using bench::Testbed;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

inline bool UsesRealGpu() { return std::getenv("MILLPOND_TEST_ON_GPU") != nullptr; }

// Matches a callable that throws an Error with `code` whose message contains `expected_message`.
inline auto ThrowsError(ErrorCode code, const std::string& expected_message = "") {
  return ::testing::Throws<Error>(
      AllOf(::testing::Property(&Error::code, code),
            ::testing::Property(&Error::what, HasSubstr(expected_message))));
}

// Owns a pool and a testbed. Stop() fails the test if there was a violation or, on the emulator, a
// leak.
class Fixture : public ::testing::Test {
 protected:
  void TearDown() override { Stop(); }

  void Start(const emulator::Config& config, const Options& options = {});
  void Stop();

  Pool& pool() { return pool_.value(); }
  bench::Testbed& testbed() { return *testbed_; }
  Statistics statistics() { return pool().statistics(); }
  CUstream CreateUnattachedStream() { return testbed_->AddStream(); }
  CUstream CreateAttachedStream();
  void UpdateOptions(const char* text) { pool().UpdateOptions(text); }

  // AllocateBlock also writes the block on `stream`, and FreeBlock first reads it there.
  Block AllocateBlock(std::size_t bytes, CUstream stream);
  void FreeBlock(const Block& block, CUstream stream);
  // Orders `using_stream` after `writing_stream`, calls RecordUse and reads the block.
  void UseOnStream(const Block& block, CUstream using_stream, CUstream writing_stream);
  // Returns `count` allocated blocks of `bytes`, each followed by a free block of the same size.
  std::vector<Block> FragmentPool(int count, std::size_t bytes, CUstream stream);
  // Returns the error of a request that must fail. Throws std::logic_error if it succeeds.
  OutOfMemory ExpectOutOfMemory(std::size_t bytes, CUstream stream);

  // Empties the cache until no bytes are pending, for up to 3 seconds, because the driver reports a
  // graph's destruction asynchronously. Returns the bytes that remain reserved.
  std::size_t WaitForGraphRelease();

  template <typename Body>
  void RunOnAnotherThread(const Body& body) {
    StartThread(body).join();
  }
  template <typename Body>
  std::thread StartThread(const Body& body) {
    return std::thread([this, body] {
      const internal::ContextScope scope(testbed_->context());
      body();
    });
  }

 private:
  std::unique_ptr<bench::Testbed> testbed_;
  std::optional<Pool> pool_;
  std::vector<Registration> attachments_;
};

// Runs on the emulator, and on a real GPU in the GPU check, which selects suites by this prefix.
class AnyDevice : public Fixture {
 protected:
  void SetUp() override { Start({}); }
};

class Emulated : public Fixture {
 protected:
  void SetUp() override {
    if (UsesRealGpu()) GTEST_SKIP() << "Requires the emulator.";
  }
  static emulator::Emulator& machine() { return emulator::Load(); }
  static emulator::Counts counts() { return machine().ReadCounts(); }
  static emulator::Usage usage(int device = 0) { return machine().ReadUsage(device); }
  static void WaitUntilThreadBlocks() {
    while (machine().CountWaiters() == 0) std::this_thread::yield();
  }
};

}  // namespace millpond::test
