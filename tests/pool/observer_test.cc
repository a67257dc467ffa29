// Trace recording, failure snapshots, observers and process-wide callbacks.
#include <unistd.h>

#include <fstream>
#include <set>
#include <sstream>

#include "tests/support/files.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using ObserverTest = Emulated;

TEST_F(ObserverTest, TraceStartsWithAllocatedBlocksAndIsFlushedAfterEachCall) {
  Start({});
  const std::string path = ::testing::TempDir() + "recording-" + std::to_string(getpid()) + ".csv";
  CUstream stream = CreateAttachedStream();
  const Block first_block = AllocateBlock(1000, stream);
  Registration recording = pool().Record(path);
  EXPECT_THAT([&] { auto second_recording = pool().Record(path); },
              ThrowsError(ErrorCode::kInvalidArgument, "exists"));
  const Block second_block = AllocateBlock(2 * kMiB, nullptr);
  UseOnStream(second_block, stream, nullptr);
  FreeBlock(first_block, stream);
  const auto read_trace = [&] {
    return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  };
  const char* rows =
      "op,id,bytes,stream,client,trace_version=3\nalloc,0,1000,0\nalloc,1,2097152,1\nuse,1,,"
      "0\nfree,0,,"
      "0\n";
  EXPECT_EQ(read_trace(), rows);
  recording.Reset();
  FreeBlock(second_block, nullptr);
  EXPECT_EQ(read_trace(), rows);
  std::filesystem::remove(path);
}

TEST_F(ObserverTest, TraceFromConcurrentThreadsIsConsistent) {
  Start({});
  const std::string path = ::testing::TempDir() + "threads-" + std::to_string(getpid()) + ".csv";
  const Registration recording = pool().Record(path);
  const auto allocate_repeatedly = [&] {
    for (int i = 0; i < 2000; ++i) pool().Free(pool().Allocate(512, nullptr), nullptr);
  };
  std::thread other = StartThread(allocate_repeatedly);
  allocate_repeatedly();
  other.join();
  std::ifstream file(path);
  std::set<int> allocated_ids;
  int rows = 0;
  std::string row;
  for (std::getline(file, row); std::getline(file, row); ++rows) {
    const int id = std::stoi(row.substr(row.find(',') + 1));
    ASSERT_TRUE(row.starts_with("alloc") ? allocated_ids.insert(id).second
                                         : allocated_ids.erase(id) == 1)
        << row;
    ASSERT_LE(allocated_ids.size(), 2);
  }
  EXPECT_EQ(rows, 8000);
  std::filesystem::remove(path);
}

TEST_F(ObserverTest, FailureWritesSnapshotWithoutOverwritingOtherFile) {
  const TemporaryFile existing_file("unrelated");
  const std::filesystem::path directory = existing_file.path() + "-snapshots";
  std::filesystem::create_directory(directory);
  std::filesystem::copy_file(existing_file.path(), directory / "oom.json");
  Start({}, {.limit = 64 * kMiB, .oom_snapshot = directory / "oom.json"});
  static_cast<void>(pool().Allocate(40 * kMiB + 1, nullptr, Client("loader")));
  ExpectOutOfMemory(40 * kMiB, nullptr);
  std::vector<std::string> texts;
  for (const auto& file : std::filesystem::directory_iterator(directory))
    texts.push_back((std::ostringstream() << std::ifstream(file.path()).rdbuf()).str());
  EXPECT_THAT(texts, ::testing::UnorderedElementsAre(
                         "unrelated", AllOf(HasSubstr("41943041"), HasSubstr("loader"),
                                            HasSubstr("the limit option"))));
  std::filesystem::remove_all(directory);
}

TEST_F(ObserverTest, MemoryOnlyObserverReceivesNoBlockEvent) {
  Start({});
  std::vector<Event::Kind> kinds;
  const Registration memory_observer =
      pool().Observe([&](const Event& event) { kinds.push_back(event.kind); }, Detail::kMemoryOnly);
  const Registration full_observer = pool().Observe([](const Event&) {});
  FreeBlock(AllocateBlock(kMiB, nullptr), nullptr);
  pool().EmptyCache();
  EXPECT_THAT(kinds, ElementsAre(Event::Kind::kGrow, Event::Kind::kRelease));
}

TEST_F(ObserverTest, ProcessWideCallbackAppliesToPoolCreatedLater) {
  std::optional<Block> evictable_block;
  const Registration callback = OnPressure([&](std::size_t) {
    if (evictable_block) FreeBlock(*std::exchange(evictable_block, std::nullopt), nullptr);
  });
  Start({.capacity = kGiB}, {.headroom = 0});
  evictable_block = AllocateBlock(768 * kMiB, nullptr);
  EXPECT_EQ(pool().ReadObtainableBytes(), 256 * kMiB);
  FreeBlock(AllocateBlock(768 * kMiB, nullptr), nullptr);
  EXPECT_FALSE(evictable_block);
}

}  // namespace
}  // namespace millpond::test
