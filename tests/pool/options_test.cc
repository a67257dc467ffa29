// Updating options, and the process-wide state that covers every pool.
#include <filesystem>
#include <fstream>
#include <sstream>

#include "millpond/c_api.h"
#include "tests/support/files.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

class OptionsTest : public Emulated {};

TEST_F(OptionsTest, UpdateKeepsUnnamedOptions) {
  Start({}, {.limit = kGiB});
  pool().UpdateOptions("headroom=1MiB");
  EXPECT_EQ(pool().options(), (Options{.limit = kGiB, .headroom = kMiB}));
  EXPECT_THAT([&] { pool().UpdateOptions("headroom=2MiB,preallocate=2GiB"); },
              ThrowsError(ErrorCode::kInvalidArgument, "above the limit"));
  pool().SetOptions(pool().options().With("max_growth=4MiB"));
  EXPECT_EQ(pool().options(), (Options{.limit = kGiB, .max_growth = 4 * kMiB, .headroom = kMiB}));
}

TEST_F(OptionsTest, ConcurrentUpdatesAreNotLost) {
  Start({});
  constexpr std::size_t kUpdateCount = 2000;
  const auto update_repeatedly = [&](const std::string& name, auto field) {
    for (std::size_t value = 1; value <= kUpdateCount; ++value) {
      const std::string text = name + "=" + std::to_string(value);
      ASSERT_EQ(millpond_set_options(reinterpret_cast<millpond_pool*>(&pool()), text.c_str()), 0);
      pool().UpdateOptions([](const Options& current) {
        std::this_thread::yield();
        return "limit=" + std::to_string(current.limit.value_or(0) + 1);
      });
      ASSERT_EQ(pool().options().*field, value);
    }
  };
  std::thread other = StartThread([&] { update_repeatedly("headroom", &Options::headroom); });
  update_repeatedly("max_growth", &Options::max_growth);
  other.join();
  EXPECT_EQ(pool().options().limit, 2 * kUpdateCount);
}

TEST_F(OptionsTest, AdapterDefaultDoesNotOverrideExplicitOption) {
  for (const auto& [text, expected] : {std::pair("oom_snapshot=allow_unrecorded_uses.json", true),
                                       {"allow_unrecorded_uses=false", false}}) {
    Start({});
    pool().UpdateOptions(text);
    pool().AllowUnrecordedUsesByDefault();
    EXPECT_EQ(pool().options().allow_unrecorded_uses, expected) << text;
  }
}

class ProcessWideTest : public Emulated {};

TEST_F(ProcessWideTest, SummaryIncludesDestroyedPools) {
  Start({});
  const Client client("summary test");
  for (const std::size_t bytes : {8 * kMiB, 4 * kMiB}) {
    static_cast<void>(Pool(Device(0)).Allocate(bytes, nullptr, client));
  }
  static_cast<void>(pool().Allocate(kMiB, nullptr, client));
  const std::vector<ClientUsage> clients = SummarizeUsage().at(0).clients;
  const auto usage = std::ranges::find(clients, client, &ClientUsage::client);
  ASSERT_NE(usage, clients.end());
  EXPECT_EQ(usage->allocations, 3);
  EXPECT_EQ(usage->peak_live_bytes, 8 * kMiB);
  EXPECT_EQ(usage->live_bytes, kMiB);
}

TEST_F(ProcessWideTest, NamedSnapshotHasLatestFailureWithStacks) {
  const TemporaryFile unique_name("");
  const std::filesystem::path directory = unique_name.path() + "-snapshots";
  std::filesystem::create_directory(directory);
  Start({}, {.limit = 64 * kMiB, .oom_snapshot = directory / "oom.json"});
  const Block block = AllocateBlock(40 * kMiB, nullptr);
  const Registration provider = RegisterStackProvider(
      [&](const void* pointer) { return pointer == block.pointer ? "forward (model.py:7)" : ""; });
  for (const std::size_t bytes : {40'000'001, 40'000'002, 40'000'003})
    ExpectOutOfMemory(bytes, nullptr);
  const auto read_file = [&](const char* name) {
    return (std::ostringstream() << std::ifstream(directory / name).rdbuf()).str();
  };
  EXPECT_THAT(read_file("oom.json"), AllOf(HasSubstr("40000003"), HasSubstr("model.py:7")));
  EXPECT_THAT(read_file("oom.2.json"), HasSubstr("40000001"));
  EXPECT_EQ(std::filesystem::remove_all(directory), 3);
}

}  // namespace
}  // namespace millpond::test
