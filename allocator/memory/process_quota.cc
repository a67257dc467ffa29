#include "allocator/memory/process_quota.h"

#include <string>

#include "allocator/base/mutex.h"

namespace millpond::internal {
namespace {

struct QuotaState {
  Mutex mutex;
  std::optional<QuotaOptions> quota ABSL_GUARDED_BY(mutex);
  bool is_updated ABSL_GUARDED_BY(mutex) = false;
};

QuotaState& GetQuotaState() {
  static auto& state = *new QuotaState;
  return state;
}

QuotaOptions ExtractQuota(const Options& options) { return {options.limit, options.fraction}; }

}  // namespace

QuotaOptions GetProcessQuota() {
  QuotaState& state = GetQuotaState();
  const MutexLock lock(state.mutex);
  if (!state.quota) state.quota = ExtractQuota(Options::FromEnvironment());
  return *state.quota;
}

void ReloadProcessQuota() {
  QuotaState& state = GetQuotaState();
  const MutexLock lock(state.mutex);
  if (!state.is_updated) state.quota = ExtractQuota(Options::FromEnvironment());
}

void UpdateProcessQuota(std::string_view text) {
  const QuotaOptions current = GetProcessQuota();
  // `preallocate` is validated against each pool's limit, not against the quota.
  const Options updated = Options{.limit = current.limit, .fraction = current.fraction}.With(
      std::string(text) + ",preallocate=0");
  QuotaState& state = GetQuotaState();
  const MutexLock lock(state.mutex);
  state.quota = ExtractQuota(updated);
  state.is_updated = true;
}

}  // namespace millpond::internal
