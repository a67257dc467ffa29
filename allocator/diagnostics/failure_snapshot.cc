#include "allocator/diagnostics/failure_snapshot.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "allocator/base/formats.h"
#include "allocator/diagnostics/snapshot_files.h"
#include "allocator/driver/api.h"
#include "allocator/heap/block.h"

namespace millpond::internal {
namespace {

using Json = nlohmann::ordered_json;

// Keeps the file well below the size that the reader accepts.
constexpr std::size_t kMaxStackBytes = 64 * kMiB;

std::string SerializeJson(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string ReadDeviceName(Device device) {
  std::array<char, 128> name{};
  struct {
    MILLPOND_DECLARE_CALL(DeviceGetName, 2000)
  } api;
  MILLPOND_LOAD_CALL(DeviceGetName, 2000)
  api.DeviceGetName(name.data(), name.size() - 1, device.ordinal());
  return name.data();
}

Json DescribePool(const Shortage& shortage, const char* explanation, const Statistics& statistics) {
  Json header = {{"format", kSnapshotFormat},
                 {"version", kSnapshotVersion},
                 {"device", shortage.device.ordinal()},
                 {"device_name", ReadDeviceName(shortage.device)},
                 {"explanation", explanation},
                 {"requested_bytes", shortage.requested_bytes},
                 {"card_total_bytes", shortage.card_total_bytes},
                 {"card_free_bytes", shortage.card_free_bytes}};
  ForEachStatistic(statistics,
                   [&](const char* key, auto value) { header["statistics"][key] = value; });
  for (std::size_t i = 0; i < kSlowPathStageCount; ++i) {
    const auto stage = static_cast<SlowPathStage>(i);
    header["rungs"].push_back({{"name", GetStoredStageName(stage)},
                               {"count", statistics.count(stage)},
                               {"tried", std::ranges::count(shortage.tried, stage) > 0}});
  }
  return header;
}

// By address. The largest blocks get theirs first.
std::map<Address, std::string> CollectStacks(std::vector<BlockInfo> blocks) {
  std::map<Address, std::string> stacks;
  std::ranges::sort(blocks, std::greater(), &BlockInfo::size);
  std::size_t stack_bytes = 0;
  for (const BlockInfo& block : blocks) {
    if (block.state != BlockState::kLive || stack_bytes > kMaxStackBytes) continue;
    StackQuery query{reinterpret_cast<const void*>(block.address)};
    StackProviders::Id cursor = 0;
    while (query.stack.empty() && GetStackProviders().CallNext(cursor, &query)) {
    }
    stack_bytes += query.stack.size();
    if (!query.stack.empty()) stacks[block.address] = std::move(query.stack);
  }
  return stacks;
}

Json DescribeBlock(const BlockInfo& block, const std::map<Address, std::string>& stacks) {
  Json record = {{"address", block.address},
                 {"size", block.size},
                 {"state", kBlockStateNames.at(static_cast<std::size_t>(block.state))}};
  if (block.state == BlockState::kLive) record["requested"] = block.requested;
  if (block.stream) record["stream"] = reinterpret_cast<std::uintptr_t>(block.stream->handle());
  if (block.client) record["client"] = block.client.name();
  if (const auto found = stacks.find(block.address); found != stacks.end()) {
    record["stack"] = found->second;
  }
  return record;
}

// The blocks come last, one per line, so that a truncated file loses only some of them.
std::string FormatSnapshot(const Json& header, const Snapshot& snapshot,
                           const std::map<Address, std::string>& stacks) {
  std::string text = SerializeJson(header);
  text.back() = ',';
  text += "\n\"blocks\":[";
  const char* separator = "\n";
  for (const BlockInfo& block : snapshot.blocks) {
    if (block.location != BlockLocation::kDevice) continue;
    absl::StrAppend(&text, std::exchange(separator, ",\n"),
                    SerializeJson(DescribeBlock(block, stacks)));
  }
  return text + "\n]}\n";
}

// The failures that share a path and a device. They belong to the process and not to a pool, since
// a retry loop may create new pools.
struct FailureSeries {
  using State =
      std::tuple<const void*, std::size_t, std::size_t, std::size_t, std::size_t, std::string>;

  FailureSeries(const std::string& path, int device) : files(path, device) {}

  Mutex mutex;
  SnapshotFiles files ABSL_GUARDED_BY(mutex);
  State saved_state ABSL_GUARDED_BY(mutex);
  std::atomic<bool> has_reported_error = false;
};

FailureSeries& GetFailureSeries(const std::string& path, int device) {
  struct Registry {
    Mutex mutex;
    std::map<std::pair<std::string, int>, FailureSeries> series ABSL_GUARDED_BY(mutex);
  };
  static auto& registry = *new Registry;
  const MutexLock lock(registry.mutex);
  return registry.series.try_emplace({path, device}, path, device).first->second;
}

}  // namespace

StackProviders& GetStackProviders() {
  static auto& providers = *new StackProviders;
  return providers;
}

std::string FormatLiveSnapshot(const Snapshot& snapshot, Device device, std::size_t total_bytes) {
  Json header =
      DescribePool({.device = device, .card_total_bytes = total_bytes}, "", snapshot.statistics);
  header.erase("card_free_bytes");
  return FormatSnapshot(header, snapshot, {});
}

void SaveFailureSnapshot(const std::string& path, const OutOfMemory& failure, const void* pool,
                         absl::FunctionRef<Snapshot()> get_snapshot) noexcept {
  if (path.empty()) return;
  const Shortage& shortage = failure.shortage();
  FailureSeries* series = nullptr;
  try {
    series = &GetFailureSeries(path, shortage.device.ordinal());
    const FailureSeries::State state{pool,
                                     shortage.requested_bytes,
                                     shortage.pool.live_bytes,
                                     shortage.pool.live_blocks,
                                     shortage.pool.held_bytes,
                                     shortage.failed_call};
    if (const MutexLock lock(series->mutex); state == series->saved_state) return;
    // Without the lock, since a stack provider may wait for the GIL.
    const Snapshot snapshot = get_snapshot();
    const std::string text =
        FormatSnapshot(DescribePool(shortage, failure.what(), snapshot.statistics), snapshot,
                       CollectStacks(snapshot.blocks));
    const MutexLock lock(series->mutex);
    if (const auto name = series->files.Write(text)) {
      std::fprintf(
          stderr, "millpond: out of memory. To see what uses it: millpond report %s -o page.html\n",
          name->c_str());
    }
    series->saved_state = state;
  } catch (const std::exception& error) {
    if (series != nullptr && series->has_reported_error.exchange(true)) return;
    std::fprintf(stderr, "millpond: the snapshot was not written: %s.\n", error.what());
  }
}

}  // namespace millpond::internal
