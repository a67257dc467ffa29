// Each test runs an allocator or a program with one defect and expects the matching violation.
#include <set>

#include "tests/support/capture.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using emulator::ViolationKind;
constexpr std::size_t kPageBytes = 2 * kMiB;

enum class Defect {
  kNone,
  kIgnoresStreams,
  kReturnsBlockTwice,
  kAliasesAllocatedPage,
  kUnmapsWithoutWait,
  kSkipsSetAccess,
  kUsesDestroyedStream,
  kUnmapsPartialMapping,
  kQueriesCapturingStream,
};

// Allocates two half-page blocks from one page, which is mapped at two addresses.
class SinglePageAllocator {
 public:
  explicit SinglePageAllocator(Defect defect) : defect_(defect) {
    CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = kDevice};
    MILLPOND_CUDA(MemAddressReserve, &base_, 2 * kPageBytes, 0, 0, 0);
    MILLPOND_CUDA(MemCreate, &page_, kPageBytes, &properties, 0);
    MILLPOND_CUDA(EventCreate, &free_event_, CU_EVENT_DISABLE_TIMING);
    const CUmemAccessDesc access{kDevice, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    for (const CUdeviceptr address : {base_, base_ + kPageBytes}) {
      MILLPOND_CUDA(MemMap, address, kPageBytes, 0, page_, 0);
      if (defect != Defect::kSkipsSetAccess)
        MILLPOND_CUDA(MemSetAccess, address, kPageBytes, &access, 1);
    }
  }
  ~SinglePageAllocator() {
    if (defect_ != Defect::kUnmapsWithoutWait) Driver().EventSynchronize(free_event_);
    if (defect_ == Defect::kUsesDestroyedStream) Driver().StreamSynchronize(latest_stream_);
    if (defect_ == Defect::kUnmapsPartialMapping) Driver().MemUnmap(base_, kPageBytes / 2);
    Driver().MemUnmap(base_, 2 * kPageBytes);
    Driver().MemRelease(page_);
    Driver().MemAddressFree(base_, 2 * kPageBytes);
    Driver().EventDestroy(free_event_);
  }

  void* Allocate(CUstream stream) {
    if (defect_ != Defect::kIgnoresStreams) Driver().StreamWaitEvent(stream, free_event_, 0);
    CUdeviceptr address = base_;
    if (allocated_count_++ > 0 && defect_ != Defect::kReturnsBlockTwice) {
      address += kPageBytes / 2 + (defect_ == Defect::kAliasesAllocatedPage ? kPageBytes : 0);
    }
    return reinterpret_cast<void*>(address);
  }
  void Free(CUstream stream) {
    --allocated_count_;
    Driver().EventRecord(free_event_, latest_stream_ = stream);
  }
  void QueryStreamId(CUstream stream) const {
    CUstreamCaptureStatus status{};
    unsigned long long id = 0;
    Driver().StreamIsCapturing(stream, &status);
    if (status == CU_STREAM_CAPTURE_STATUS_NONE || defect_ == Defect::kQueriesCapturingStream) {
      Driver().StreamGetId(stream, &id);
    }
  }

 private:
  static constexpr CUmemLocation kDevice{CU_MEM_LOCATION_TYPE_DEVICE, 0};

  Defect defect_;
  CUdeviceptr base_ = 0;
  CUmemGenericAllocationHandle page_ = 0;
  CUevent free_event_ = nullptr;
  CUstream latest_stream_ = nullptr;
  int allocated_count_ = 0;
};

class RaceDetectorTest : public Emulated {
 protected:
  static std::set<ViolationKind> TakeViolationKinds() {
    std::set<ViolationKind> kinds;
    for (const auto& violation : machine().TakeViolations()) kinds.insert(violation.kind);
    return kinds;
  }

  std::set<ViolationKind> RunAllocator(Defect defect) {
    Start({});
    {
      SinglePageAllocator allocator(defect);
      CUstream first = CreateUnattachedStream();
      CUstream second = nullptr;
      MILLPOND_CUDA(StreamCreate, &second, CU_STREAM_NON_BLOCKING);
      for (CUstream stream : {first, second}) {
        const Block a = testbed().BeginBlock(allocator.Allocate(stream), kPageBytes / 2, stream);
        const Block b = testbed().BeginBlock(allocator.Allocate(stream), kPageBytes / 2, stream);
        for (const Block& block : {a, b}) {
          testbed().EndBlock(block);
          allocator.Free(stream);
        }
        // The work completes before the next stream starts, but no synchronization orders the two.
        machine().clock() += 1000;
      }
      MILLPOND_CUDA(StreamDestroy, second);
      CUgraph graph = nullptr;
      MILLPOND_CUDA(StreamBeginCapture, first, CU_STREAM_CAPTURE_MODE_GLOBAL);
      allocator.QueryStreamId(first);
      Driver().StreamEndCapture(first, &graph);
    }
    return TakeViolationKinds();
  }
};

TEST_F(RaceDetectorTest, CorrectAllocatorHasNoViolations) {
  EXPECT_THAT(RunAllocator(Defect::kNone), IsEmpty());
}

TEST_F(RaceDetectorTest, EachAllocatorDefectReportsItsViolation) {
  for (const auto& [defect, expected_kind] :
       {std::pair(Defect::kIgnoresStreams, ViolationKind::kRace),
        {Defect::kReturnsBlockTwice, ViolationKind::kOverlap},
        {Defect::kAliasesAllocatedPage, ViolationKind::kAliasedAccess},
        {Defect::kUnmapsWithoutWait, ViolationKind::kUnmapInUse},
        {Defect::kSkipsSetAccess, ViolationKind::kBadAddress},
        {Defect::kUsesDestroyedStream, ViolationKind::kInvalidHandle},
        {Defect::kUnmapsPartialMapping, ViolationKind::kIllegalCall},
        {Defect::kQueriesCapturingStream, ViolationKind::kIllegalCall}}) {
    EXPECT_THAT(RunAllocator(defect), ::testing::Contains(expected_kind))
        << "defect " << static_cast<int>(defect);
  }
}

TEST_F(RaceDetectorTest, FreeDuringIncompleteCollectiveReportsDeadlock) {
  Start({.deadlock_timeout = std::chrono::milliseconds(20)});
  CUdeviceptr address = 0;
  MILLPOND_CUDA(MemAlloc, &address, kMiB);
  machine().Launch(CreateUnattachedStream(), {.start_signal = 1, .wait_signal = 2});
  EXPECT_NE(Driver().MemFree(address), CUDA_SUCCESS);
  EXPECT_THAT(TakeViolationKinds(), ElementsAre(ViolationKind::kDeadlock));
  machine().Launch(CreateUnattachedStream(), {.start_signal = 2, .wait_signal = 1});
  EXPECT_EQ(Driver().MemFree(address), CUDA_SUCCESS);
}

TEST_F(RaceDetectorTest, ConcurrentReadsRaceOnlyWithWrite) {
  Start({});
  CUstream writer = CreateUnattachedStream();
  CUstream reader = CreateUnattachedStream();
  const Block block = AllocateBlock(kMiB, writer);
  testbed().OrderStreams(writer, reader);
  testbed().ReadBlock(block, reader);
  testbed().ReadBlock(block, writer);
  EXPECT_THAT(TakeViolationKinds(), IsEmpty());
  machine().Launch(writer, {AddressOf(block.pointer) + 1000, 1, /*writes=*/true});
  EXPECT_THAT(TakeViolationKinds(), ElementsAre(ViolationKind::kRace));
}

TEST_F(RaceDetectorTest, WorkCompletesAfterLagAndDependencies) {
  Start({.lag = 10});
  CUstream blocked = CreateUnattachedStream();
  CUstream dependent = CreateUnattachedStream();
  machine().Launch(blocked, {.wait_signal = 1});
  CUevent early = testbed().RecordEvent(dependent);
  testbed().OrderStreams(blocked, dependent);
  CUevent late = testbed().RecordEvent(dependent);
  machine().clock() += 9;
  EXPECT_EQ(Driver().EventQuery(early), CUDA_ERROR_NOT_READY);
  machine().clock() += 1;
  EXPECT_EQ(Driver().EventQuery(early), CUDA_SUCCESS);
  EXPECT_EQ(Driver().EventQuery(late), CUDA_ERROR_NOT_READY);
  machine().SetSignal(1);
  EXPECT_EQ(Driver().EventQuery(late), CUDA_SUCCESS);
}

TEST_F(RaceDetectorTest, MemoryCallsAreCountedAndPriced) {
  for (const auto& [prices, expected_microseconds] :
       {std::pair(emulator::PriceTable::kH100, 8 + 2 * (0.5 + 23 + 15) + 9),
        {emulator::PriceTable::kA100, 193 + 2 * (1.5 + 36 + 26)}}) {
    Start({.prices = prices});
    { const SinglePageAllocator allocator(Defect::kNone); }
    EXPECT_EQ(counts().memory_calls, 7);
    EXPECT_EQ(counts().modelled_microseconds, expected_microseconds);
    EXPECT_EQ(usage().peak_held_bytes, kPageBytes);
  }
}

TEST_F(RaceDetectorTest, ReportsUnannouncedCaptureOnAttachedStream) {
  Start({});
  CUstream stream = CreateUnattachedStream();
  const auto capture_work = [&] {
    Capture capture(stream);
    FreeBlock(AllocateBlock(kMiB, stream), stream);
    capture.End();
    return TakeViolationKinds();
  };
  Registration attachment = pool().Attach(stream);
  EXPECT_THAT(capture_work(), ElementsAre(ViolationKind::kUnannouncedCapture));
  {
    const Registration announcement = pool().AnnounceCapture(stream);
    EXPECT_THAT(capture_work(), IsEmpty());
  }
  EXPECT_THAT(capture_work(), ElementsAre(ViolationKind::kUnannouncedCapture));
  attachment.Reset();
  EXPECT_THAT(capture_work(), IsEmpty());
}

}  // namespace
}  // namespace millpond::test
