// The default pool of each device, and the options that they share.
#include "allocator/pool/default_pools.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/base/mutex.h"
#include "allocator/memory/process_quota.h"
#include "allocator/pool/per_device.h"
#include "millpond/quota.h"

namespace millpond {
namespace {

struct DefaultPools {
  // Recursive, since an observer that UpdateOptions notifies may create another default pool.
  internal::RecursiveMutex mutex;
  // Every update so far. MILLPOND_OPTIONS is read at each creation.
  std::string options_text ABSL_GUARDED_BY(mutex);
  std::vector<Pool*> pools ABSL_GUARDED_BY(mutex);
};

using DefaultPoolsLock = internal::ScopedLock<internal::RecursiveMutex>;

DefaultPools& GetDefaultPools() {
  static auto& defaults = *new DefaultPools;
  return defaults;
}

}  // namespace

Pool& Pool::Default(Device device) {
  if (Pool* pool = FindDefault(device)) return *pool;
  internal::RequireUsableCuda();
  DefaultPools& defaults = GetDefaultPools();
  const DefaultPoolsLock lock(defaults.mutex);
  if (Pool* pool = FindDefault(device)) return *pool;
  auto pool =
      std::make_unique<Pool>(device, Options::FromEnvironment().With(defaults.options_text));
  // This changes no value. It marks the options that the user named as explicit.
  const char* environment_text = std::getenv("MILLPOND_OPTIONS");
  pool->UpdateOptions(
      absl::StrCat(absl::NullSafeStringView(environment_text), ",", defaults.options_text));
  defaults.pools.push_back(pool.get());
  pool->impl_->endpoint().MarkDefault();
  internal::GetDeviceSlot<internal::PoolImpl>(device) = pool->impl_.get();
  // Never destroyed, since static objects may use it until the process ends.
  return *(internal::GetDeviceSlot<Pool>(device) = pool.release());
}

Pool* Pool::FindDefault(Device device) { return internal::GetDeviceSlot<Pool>(device); }

void Pool::UpdateDefaultOptions(std::string_view text) {
  internal::UpdateDefaultPools(text,
                               [&](Pool& pool, internal::PoolImpl&) { pool.UpdateOptions(text); });
}

std::optional<Quota> ReadQuota(Device device) {
  internal::RequireUsableCuda();
  if (!internal::GetProcessQuota().is_set()) return std::nullopt;
  Pool::Default(device);
  internal::PoolMemory& memory =
      internal::GetDeviceSlot<internal::PoolImpl>(device).load()->memory();
  const internal::MemoryBudget budget = memory.GetBudget();
  if (!budget.quota_bytes) return std::nullopt;
  const std::size_t total_bytes = std::min(*budget.quota_bytes, memory.device().total_bytes());
  return Quota{total_bytes, std::min(budget.available_under_quota, total_bytes)};
}

void internal::UpdateDefaultPools(std::string_view text,
                                  absl::FunctionRef<void(Pool&, PoolImpl&)> apply) {
  RequireUsableCuda();
  DefaultPools& defaults = GetDefaultPools();
  const DefaultPoolsLock lock(defaults.mutex);
  // Invalid text must change no pool.
  const std::string combined_text = defaults.options_text + "," + std::string(text);
  Options::FromEnvironment().With(combined_text);
  for (const Pool* pool : defaults.pools) pool->options().With(text);

  for (Pool* pool : std::vector(defaults.pools)) {
    apply(*pool, *GetDeviceSlot<PoolImpl>(pool->device()));
  }
  defaults.options_text = combined_text;
}

}  // namespace millpond
