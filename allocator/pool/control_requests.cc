#include "allocator/pool/control_requests.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/diagnostics/failure_snapshot.h"
#include "allocator/driver/nvml.h"
#include "allocator/memory/process_quota.h"
#include "allocator/pool/default_pools.h"

namespace millpond::internal {
namespace {

// Makes no driver call and takes no mapping mutex, so it works while the job is inside the driver.
PoolStatus ReadPoolStatus(PoolEndpoint& endpoint) {
  PoolMemory& memory = endpoint.memory();
  const DeviceState& device = memory.device();
  const MemoryBudget budget =
      MemoryBudget::Compute({.is_host = device.is_host(),
                             .device_total_bytes = device.total_bytes(),
                             .quota = device.is_host() ? QuotaOptions{} : GetProcessQuota()},
                            memory.GetOptions());
  PoolStatus status{.id = endpoint.id(),
                    .device = device.device().ordinal(),
                    .device_uuid = "GPU-" + FormatUuid(device.uuid()),
                    .is_pinned_host = device.is_host(),
                    .is_default = endpoint.is_default(),
                    .quota_bytes = budget.quota_bytes,
                    .statistics = memory.GetStatistics(),
                    .recent_failures = memory.failure_history().List()};
  if (budget.max_reserved_bytes <= kLargestRequest) status.limit_bytes = budget.max_reserved_bytes;
  for (const ClientUsage& usage : endpoint.cache().ListClients()) {
    status.clients.push_back({std::string(usage.client.name()), usage.live_bytes,
                              usage.peak_live_bytes, usage.allocations});
  }
  return status;
}

StatusResponse MakeStatusResponse(std::size_t released_bytes) {
  StatusResponse response{.released_bytes = released_bytes};
  VisitEndpoints(
      [&](PoolEndpoint& endpoint) { response.pools.push_back(ReadPoolStatus(endpoint)); });
  return response;
}

// Shrinks each device pool to the size that `get_keep_bytes` returns. Returns the released bytes.
std::size_t TrimPools(absl::FunctionRef<std::size_t(PoolMemory&)> get_keep_bytes) {
  std::size_t released_bytes = 0;
  VisitEndpoints([&](PoolEndpoint& endpoint) {
    PoolMemory& memory = endpoint.memory();
    if (memory.device().is_host()) return;
    endpoint.RunIfDriverCallsEnabled([&] {
      const DriverScope scope(memory.device().context());
      const std::size_t keep_bytes = get_keep_bytes(memory);
      released_bytes += memory.ReleaseInBackground(
          SaturatingSubtract(endpoint.cache().reserved_bytes(), keep_bytes));
    });
  });
  return released_bytes;
}

IpcMessage ServeControlRequest(const StatusRequest& /*request*/) { return MakeStatusResponse(0); }

IpcMessage ServeControlRequest(const TrimRequest& /*request*/) {
  return MakeStatusResponse(TrimPools([](PoolMemory&) { return 0; }));
}

IpcMessage ServeControlRequest(const SetOptionsRequest& request) {
  std::map<PoolMemory*, PoolMemory::OptionChange> changes;
  UpdateDefaultPools(request.text, [&](Pool&, PoolImpl& pool) {
    const bool has_run = pool.endpoint().RunIfDriverCallsEnabled([&] {
      changes[&pool.memory()] =
          pool.ApplyOptions([&](OptionState& state) { state.Update(request.text); });
    });
    if (!has_run) {
      ThrowInvalidArgument("A device is being reset. Repeat this after the job's next allocation.");
    }
  });
  UpdateProcessQuota(request.text);

  std::size_t failed_bytes = 0;
  const auto apply_bounds = [&](PoolMemory& memory) {
    // An empty update recomputes the pool's share of the quota.
    const std::size_t keep_bytes = memory.UpdateOptions([](OptionState&) {}).keep_bytes;
    const auto change = changes.extract(&memory);
    if (!change) return keep_bytes;
    if (const std::size_t bytes = change.mapped().preallocate_bytes) {
      failed_bytes += memory.Preallocate(bytes);
    }
    const std::size_t headroom_bytes = change.mapped().restored_headroom_bytes;
    return std::min(keep_bytes,
                    SaturatingSubtract(memory.GetStatistics().held_bytes, headroom_bytes));
  };
  // The second pass gives each pool the share that the later pools have released.
  std::size_t released_bytes = TrimPools(apply_bounds);
  released_bytes += TrimPools(apply_bounds);
  if (failed_bytes > 0) {
    ThrowInvalidArgument(
        absl::StrFormat("The options have changed, but %s is not available for preallocate.",
                        FormatSize(failed_bytes)));
  }
  return MakeStatusResponse(released_bytes);
}

IpcMessage ServeControlRequest(const SnapshotRequest& request) {
  std::optional<std::uint64_t> pool_id = request.pool_id;
  if (const std::vector<PoolStatus> pools = MakeStatusResponse(0).pools;
      !pool_id && !pools.empty()) {
    pool_id = std::ranges::max_element(pools, {}, [](const PoolStatus& pool) {
                return pool.statistics.held_bytes;
              })->id;
  }
  std::optional<SnapshotResponse> response;
  VisitEndpoints([&](PoolEndpoint& endpoint) {
    if (endpoint.id() != pool_id) return;
    PoolMemory& memory = endpoint.memory();
    response = {FormatLiveSnapshot(memory.GetSnapshot(), memory.device().device(),
                                   memory.device().total_bytes())};
  });
  if (response) return *std::move(response);
  ThrowInvalidArgument(pool_id ? absl::StrFormat("There is no pool %d.", *pool_id)
                               : "All of its pools have been destroyed.");
}

template <typename Response>
IpcMessage ServeControlRequest(const Response& /*response*/) {
  ThrowInvalidArgument("The message is not a request.");
}

}  // namespace

IpcMessage HandleControlRequest(const IpcMessage& request) {
  return std::visit([](const auto& typed) { return ServeControlRequest(typed); }, request);
}

}  // namespace millpond::internal
