#include "allocator/ipc/addresses.h"

#include <random>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace millpond::internal {
namespace {

constexpr const char* kServerNamePrefix = "millpond-server-";

std::string FormatMarkerPrefix(const DeviceUuid& device) {
  return absl::StrFormat("millpond-device-%d-%s-", GetEffectiveUserId(),
                         absl::BytesToHexString({device.data(), device.size()}));
}

std::vector<ServerId> ListServerIds(std::string_view prefix, Deadline deadline) {
  std::set<ServerId> ids;
  for (const std::string& name : LocalSocket::ListNames(prefix, deadline)) {
    ServerId id = 0;
    if (absl::SimpleHexAtoi(name.substr(0, name.find('-')), &id)) ids.insert(id);
  }
  return {ids.begin(), ids.end()};
}

}  // namespace

ServerId GenerateServerId() {
  std::random_device random;
  return std::uniform_int_distribution<ServerId>(1)(random);
}

std::string FormatServerName(ServerId id) { return absl::StrFormat("%s%x", kServerNamePrefix, id); }

std::string GenerateMarkerName(ServerId id, const DeviceUuid& device) {
  return absl::StrFormat("%s%x-%x", FormatMarkerPrefix(device), id, GenerateServerId());
}

std::vector<ServerId> ListServersOnDevice(const DeviceUuid& device, Deadline deadline) {
  return ListServerIds(FormatMarkerPrefix(device), deadline);
}

std::vector<ServerId> ListServers(Deadline deadline) {
  return ListServerIds(kServerNamePrefix, deadline);
}

}  // namespace millpond::internal
