#include "millpond/client.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <limits>
#include <string>
#include <utility>

#include "allocator/base/errors.h"
#include "allocator/base/mutex.h"

namespace millpond {
namespace {

std::atomic<std::size_t> client_count = 1;
thread_local bool wants_plain_allocations = false;

struct ClientRegistry {
  internal::Mutex mutex;
  std::deque<std::string> names ABSL_GUARDED_BY(mutex) = {""};  // Indexed by client number.
};

ClientRegistry& GetClientRegistry() {
  static ClientRegistry& registry = *new ClientRegistry;
  return registry;
}

}  // namespace

Client::Client(std::string_view name) {
  if (name.empty()) ThrowInvalidArgument("The client name must not be empty.");
  ClientRegistry& registry = GetClientRegistry();
  const internal::MutexLock lock(registry.mutex);
  std::deque<std::string>& names = registry.names;
  const auto number = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
  if (number > std::numeric_limits<std::uint16_t>::max())
    ThrowInvalidArgument("There can be at most 65,535 clients.");
  if (number == names.size()) names.emplace_back(name);
  client_count = names.size();
  number_ = number;
}

std::string_view Client::name() const {
  ClientRegistry& registry = GetClientRegistry();
  const internal::MutexLock lock(registry.mutex);
  return registry.names[number_];
}

Client Client::FromNumber(std::size_t number) {
  if (number >= client_count)
    ThrowInvalidArgument("There is no client " + std::to_string(number) + ".");
  Client client;
  client.number_ = number;
  return client;
}

bool WantPlainAllocations(bool is_enabled) {
  return std::exchange(wants_plain_allocations, is_enabled);
}

bool WantsPlainAllocations() { return wants_plain_allocations; }

}  // namespace millpond
