#include "millpond/c_api.h"

#include "tests/support/fixture.h"

// In a C source file that is compiled for per-thread default streams.
extern "C" millpond_status AllocateOnNullStream(millpond_pool* pool, void** pointer);

namespace millpond::test {
namespace {

class AnyDeviceFromC : public AnyDevice {
 protected:
  void SetUp() override {
    AnyDevice::SetUp();
    ASSERT_EQ(millpond_create_pool(MILLPOND_CURRENT_DEVICE, "limit=64MiB", &pool_), MILLPOND_OK);
  }
  void TearDown() override {
    EXPECT_EQ(millpond_destroy_pool(pool_), MILLPOND_OK);
    EXPECT_EQ(millpond_destroy_pool(pool_), MILLPOND_INVALID_ARGUMENT);
    AnyDevice::TearDown();
  }
  millpond_statistics ReadStatistics() {
    millpond_statistics statistics{};
    EXPECT_EQ(millpond_read_statistics(pool_, &statistics, sizeof statistics), MILLPOND_OK);
    return statistics;
  }

  millpond_pool* pool_ = nullptr;
  void* pointer_ = nullptr;
};

TEST_F(AnyDeviceFromC, ReportsShortageOfLatestFailureOnThread) {
  unsigned client = 0;
  void* block = nullptr;
  ASSERT_EQ(millpond_name_client("model", &client), MILLPOND_OK);
  ASSERT_EQ(millpond_allocate_for(pool_, 32 * kMiB, nullptr, client, &block), MILLPOND_OK);
  ASSERT_EQ(millpond_allocate(pool_, 48 * kMiB, nullptr, &pointer_), MILLPOND_OUT_OF_MEMORY);
  millpond_shortage shortage{};
  ASSERT_EQ(millpond_read_last_shortage(&shortage, sizeof shortage), 1);
  EXPECT_EQ(shortage.requested_bytes, 48 * kMiB);
  EXPECT_EQ(shortage.live_bytes, 32 * kMiB);
  EXPECT_EQ(shortage.bound, MILLPOND_BOUND_LIMIT);
  EXPECT_EQ(shortage.bound_bytes, 64 * kMiB);
  EXPECT_STREQ(shortage.failed_call, "");

  using Entries = std::vector<std::string>;
  Entries entries;
  const auto add_block = [](void* context, const millpond_block* info) {
    static_cast<Entries*>(context)->push_back(std::to_string(info->size / kMiB));
  };
  const auto add_client = [](void* context, const millpond_client_usage* usage) {
    static_cast<Entries*>(context)->emplace_back(usage->name);
  };
  EXPECT_EQ(millpond_visit_last_shortage(add_block, nullptr, add_client, &entries), MILLPOND_OK);
  EXPECT_THAT(entries, ElementsAre("32", "model"));

  RunOnAnotherThread(
      [&] { EXPECT_EQ(millpond_read_last_shortage(&shortage, sizeof shortage), 0); });
  EXPECT_EQ(millpond_free(pool_, block, nullptr), MILLPOND_OK);
  EXPECT_EQ(millpond_free(pool_, block, nullptr), MILLPOND_INVALID_POINTER);
  EXPECT_EQ(millpond_read_last_shortage(&shortage, sizeof shortage), 0);
}

TEST_F(AnyDeviceFromC, SuspendsAndResumesByTag) {
  millpond_registration* scope = nullptr;
  ASSERT_EQ(millpond_tag_allocations(pool_, "weights", &scope), MILLPOND_OK);
  ASSERT_EQ(millpond_allocate(pool_, 4 * kMiB, nullptr, &pointer_), MILLPOND_OK);
  millpond_unregister(scope);
  const millpond_tag_action action{"weights", MILLPOND_SUSPEND_KEEP};
  millpond_suspend_result result{};
  EXPECT_EQ(millpond_suspend(pool_, nullptr, 1, MILLPOND_SUSPEND_KEEP, nullptr, 0),
            MILLPOND_INVALID_ARGUMENT);
  ASSERT_EQ(millpond_suspend(pool_, &action, 1, MILLPOND_SUSPEND_LEAVE, &result, sizeof result),
            MILLPOND_OK);
  EXPECT_EQ(result.copied_bytes, 4 * kMiB);
  EXPECT_EQ(ReadStatistics().suspended_bytes, 4 * kMiB);
  millpond_block block{};
  ASSERT_EQ(millpond_find(pool_, pointer_, &block, sizeof block), MILLPOND_OK);
  EXPECT_EQ(block.location, MILLPOND_LOCATION_SUSPENDED);
  ASSERT_EQ(millpond_resume(pool_, &action.tag, 1, 0), MILLPOND_OK);
  EXPECT_EQ(ReadStatistics().live_bytes, 4 * kMiB);
}

TEST_F(AnyDeviceFromC, BlockLifecycleEmitsEvents) {
  CUstream stream = CreateUnattachedStream();
  std::vector<millpond_event_kind> kinds;
  std::array<millpond_registration*, 3> registrations{};
  const auto record_item = [](void* output, const millpond_event* event) {
    static_cast<decltype(kinds)*>(output)->push_back(event->kind);
  };
  ASSERT_EQ(millpond_observe(pool_, record_item, &kinds, registrations.data()), MILLPOND_OK);
  ASSERT_EQ(millpond_attach(pool_, stream, &registrations[1]), MILLPOND_OK);
  millpond_graph_pool* shared = nullptr;
  ASSERT_EQ(millpond_create_graph_pool(&shared), MILLPOND_OK);
  ASSERT_EQ(millpond_announce_capture(pool_, stream, shared, &registrations[2]), MILLPOND_OK);
  millpond_destroy_graph_pool(shared);
  millpond_unregister(std::exchange(registrations[2], nullptr));
  ASSERT_EQ(millpond_allocate(pool_, 1000, stream, &pointer_), MILLPOND_OK);
  EXPECT_EQ(millpond_record_use(pool_, pointer_, nullptr), MILLPOND_OK);
  EXPECT_EQ(ReadStatistics().live_bytes, 1000);
  EXPECT_EQ(millpond_free(pool_, pointer_, stream), MILLPOND_OK);
  EXPECT_EQ(millpond_trim(pool_, kGiB, nullptr), MILLPOND_OK);
  EXPECT_EQ(millpond_make_room(pool_, kMiB), MILLPOND_OK);
  std::size_t released = 0;
  EXPECT_EQ(millpond_empty_cache(pool_, &released), MILLPOND_OK);
  EXPECT_EQ(released, ReadStatistics().peak_held_bytes);
  EXPECT_EQ(millpond_reset_peaks(pool_), MILLPOND_OK);
  EXPECT_EQ(ReadStatistics().peak_held_bytes, 0);
  std::ranges::for_each(registrations, millpond_unregister);
  EXPECT_THAT(kinds, ElementsAre(MILLPOND_EVENT_GROW, MILLPOND_EVENT_ALLOCATE, MILLPOND_EVENT_USE,
                                 MILLPOND_EVENT_FREE, MILLPOND_EVENT_RELEASE));
}

TEST_F(AnyDeviceFromC, ErrorsSetStatusAndThreadLocalMessage) {
  pointer_ = this;
  EXPECT_EQ(millpond_allocate(pool_, 65 * kMiB, nullptr, &pointer_), MILLPOND_OUT_OF_MEMORY);
  EXPECT_EQ(pointer_, nullptr);
  EXPECT_THAT(millpond_last_error(), HasSubstr("the limit option, 64.00 MiB"));
  EXPECT_EQ(millpond_free(pool_, this, nullptr), MILLPOND_INVALID_POINTER);
  EXPECT_EQ(millpond_set_options(pool_, "limt=1"), MILLPOND_INVALID_ARGUMENT);
  EXPECT_EQ(millpond_allocate(nullptr, 1, nullptr, &pointer_), MILLPOND_INVALID_ARGUMENT);
  EXPECT_THAT(millpond_last_error(), HasSubstr("'pool' is null"));
  RunOnAnotherThread([] { EXPECT_STREQ(millpond_last_error(), ""); });
}

TEST_F(AnyDeviceFromC, PressureCallbackCanRaiseLimit) {
  millpond_registration* registration = nullptr;
  const auto raise_limit = [](void* pool, std::size_t /*bytes*/) {
    millpond_set_options(static_cast<millpond_pool*>(pool), "limit=128MiB");
  };
  ASSERT_EQ(millpond_on_pressure(pool_, raise_limit, pool_, &registration), MILLPOND_OK);
  EXPECT_EQ(millpond_allocate(pool_, 65 * kMiB, nullptr, &pointer_), MILLPOND_OK);
  millpond_unregister(registration);
}

TEST_F(AnyDeviceFromC, OptionalShareableAndPinnedAllocations) {
  EXPECT_EQ(millpond_try_allocate(pool_, 65 * kMiB, nullptr, &pointer_), MILLPOND_OK);
  EXPECT_EQ(pointer_, nullptr);
  EXPECT_EQ(millpond_allocate_shareable(pool_, 1, nullptr, MILLPOND_SHARING_IPC, &pointer_),
            MILLPOND_OK);
  EXPECT_EQ(ReadStatistics().held_bytes, 2 * kMiB);
  EXPECT_EQ(millpond_enable_peer_access(pool_, 99), MILLPOND_INVALID_ARGUMENT);
  millpond_pool* pinned = nullptr;
  ASSERT_EQ(millpond_create_pinned_pool(0, nullptr, &pinned), MILLPOND_OK);
  ASSERT_EQ(millpond_allocate(pinned, 1, nullptr, &pointer_), MILLPOND_OK);
  *static_cast<char*>(pointer_) = 1;
  EXPECT_EQ(millpond_destroy_pool(pinned), MILLPOND_OK);
}

TEST_F(AnyDeviceFromC, AwaitDeviceFailsDuringCapture) {
  millpond_registration* announcement = nullptr;
  ASSERT_EQ(millpond_announce_capture(pool_, CreateUnattachedStream(), nullptr, &announcement),
            MILLPOND_OK);
  EXPECT_EQ(millpond_await_device(pool_), MILLPOND_CAPTURE_IN_PROGRESS);
  EXPECT_THAT(millpond_last_error(), HasSubstr("did not wait"));
  millpond_unregister(announcement);
  EXPECT_EQ(millpond_await_device(pool_), MILLPOND_OK);
}

TEST_F(AnyDeviceFromC, FreeAfterDeviceSynchronizesOnce) {
  ASSERT_EQ(millpond_allocate_for_any_stream(pool_, kMiB, 0, &pointer_), MILLPOND_OK);
  EXPECT_EQ(millpond_free_after_device(pool_, pointer_), MILLPOND_OK);
  EXPECT_EQ(millpond_await_device(pool_), MILLPOND_OK);
  EXPECT_EQ(ReadStatistics().host_waits, 1);
  EXPECT_EQ(millpond_want_plain_allocations(1), 0);
  RunOnAnotherThread([] { EXPECT_FALSE(WantsPlainAllocations()); });
  EXPECT_EQ(millpond_want_plain_allocations(0), 1);
}

TEST_F(AnyDeviceFromC, LeasesHandlesAndReportsLibraryErrors) {
  millpond_libraries* libraries = nullptr;
  ASSERT_EQ(millpond_create_libraries(pool_, &libraries), MILLPOND_OK);
  millpond_lease output{};
  const auto copy_lease = [](void* copy, const millpond_lease* lease) {
    *static_cast<millpond_lease*>(copy) = *lease;
  };
  for (const millpond_library library : {MILLPOND_CUBLAS, MILLPOND_CUBLAS_LT, MILLPOND_CUDNN}) {
    ASSERT_EQ(millpond_with_handle(libraries, library, nullptr, copy_lease, &output), MILLPOND_OK);
    EXPECT_NE(output.handle, nullptr);
    EXPECT_EQ(output.workspace_bytes == 0, library == MILLPOND_CUDNN);
  }
  EXPECT_EQ(millpond_with_handle(libraries, MILLPOND_NCCL, nullptr, copy_lease, &output),
            MILLPOND_INVALID_ARGUMENT);
  EXPECT_EQ(millpond_guard(
                libraries, MILLPOND_CUFFT, "cufftPlan1d", 1, [](void*) { return 8; }, nullptr),
            MILLPOND_LIBRARY_ERROR);
  EXPECT_THAT(millpond_last_error(), HasSubstr("cufftPlan1d returned CUFFT_INVALID_SIZE"));
  millpond_destroy_libraries(libraries);
}

TEST_F(AnyDeviceFromC, ShorterStructIsNotOverrun) {
  millpond_statistics statistics{.live_bytes = 7, .peak_live_bytes = 7};
  EXPECT_EQ(millpond_read_statistics(pool_, &statistics, sizeof(std::size_t)), MILLPOND_OK);
  EXPECT_EQ(statistics.live_bytes, 0);
  EXPECT_EQ(statistics.peak_live_bytes, 7);
}

TEST_F(AnyDeviceFromC, NullStreamFollowsCallerCompilationMode) {
  ASSERT_EQ(AllocateOnNullStream(pool_, &pointer_), MILLPOND_OK);
  ASSERT_EQ(millpond_allocate(pool_, kMiB, nullptr, &pointer_), MILLPOND_OK);
  std::vector<CUstream> streams;
  const auto record_item = [](void* output, const millpond_block* block) {
    if (block->state != MILLPOND_BLOCK_LIVE) return;
    static_cast<decltype(streams)*>(output)->push_back(block->stream);
  };
  EXPECT_EQ(millpond_visit_blocks(pool_, record_item, &streams), MILLPOND_OK);
  EXPECT_THAT(streams, ::testing::UnorderedElementsAre(CU_STREAM_PER_THREAD, CU_STREAM_LEGACY));
}

}  // namespace
}  // namespace millpond::test
