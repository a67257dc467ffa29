#include <exception>
#include <functional>
#include <future>
#include <new>

#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

template <typename Handler>
class AnyDeviceHandlerTest : public Fixture {
 protected:
  void SetUp() override { Start({}, {.limit = 64 * kMiB}); }
  void ExceedLimit() { (void)pool().Allocate(128 * kMiB, Stream::Legacy()); }
  static void ExpectFullMessage(const std::function<void()>& body) {
    try {
      body();
      ADD_FAILURE() << "No exception was thrown.";
    } catch (const Handler& error) {
      EXPECT_THAT(error.what(), HasSubstr("128"));
      EXPECT_THAT([] { throw; },
                  ::testing::ThrowsMessage<OutOfMemory>(::testing::StrEq(error.what())));
    }
  }
};

using HandlerTypes =
    ::testing::Types<OutOfMemory, Error, std::runtime_error, std::exception, std::bad_alloc>;
TYPED_TEST_SUITE(AnyDeviceHandlerTest, HandlerTypes);

TYPED_TEST(AnyDeviceHandlerTest, CatchesOutOfMemory) {
  this->ExpectFullMessage([&] { this->ExceedLimit(); });
}

TYPED_TEST(AnyDeviceHandlerTest, CatchesRethrownExceptionFromAnotherThread) {
  const std::shared_future<void> result = std::async(std::launch::async, [&] {
    try {
      this->ExceedLimit();
    } catch (const std::bad_alloc&) {
      throw;
    }
  });
  this->ExpectFullMessage([&] { result.get(); });
}

TEST_F(AnyDevice, UnrelatedHandlersDoNotCatchOutOfMemory) {
  UpdateOptions("limit=64MiB");
  const auto allocate = [&] {
    try {
      (void)pool().Allocate(128 * kMiB, Stream::Legacy());
    } catch (const std::logic_error&) {
      ADD_FAILURE() << "Caught as std::logic_error.";
    } catch (const std::bad_array_new_length&) {
      ADD_FAILURE() << "Caught as std::bad_array_new_length.";
    }
  };
  EXPECT_THAT(allocate, ThrowsError(ErrorCode::kOutOfMemory));
}

}  // namespace
}  // namespace millpond::test
