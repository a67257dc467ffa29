// Streams of green contexts, which share the primary context's memory.
#include "tests/support/green_context.h"

#include "tests/support/capture.h"
#include "tests/support/fixture.h"

#if CUDA_VERSION >= 12050

namespace millpond::test {
namespace {

using AnyDeviceGreenContextTest = AnyDevice;

void* FindGreenContextCall(const char* name) { return internal::FindCall(name, 12050); }

TEST_F(AnyDeviceGreenContextTest, BlockMovesToOtherStreamAfterGreenStreamsWork) {
  UpdateOptions("limit=256MiB");
  const GreenContext green(FindGreenContextCall);
  CUcontext stream_context = nullptr;
  MILLPOND_CUDA(StreamGetCtx, green.stream(), &stream_context);
  EXPECT_EQ(stream_context, green.context());
  EXPECT_NE(stream_context, testbed().context().handle());

  CUstream other = CreateUnattachedStream();
  for (CUstream stream : {green.stream(), other, green.stream()}) {
    testbed().StallStream(stream);
    FreeBlock(AllocateBlock(200 * kMiB, stream), stream);
  }
  pool().EmptyCache();
  EXPECT_EQ(statistics().held_bytes, 0);
}

TEST_F(AnyDeviceGreenContextTest, ContextWideWaitIsSkippedDuringCaptureOnGreenStream) {
  const GreenContext green(FindGreenContextCall);
  Capture capture(green.stream());
  FreeBlock(AllocateBlock(kMiB, green.stream()), green.stream());
  EXPECT_FALSE(pool().AwaitDevice());
  capture.End();
  capture.Launch();
  EXPECT_TRUE(pool().AwaitDevice());
}

}  // namespace
}  // namespace millpond::test

#endif
