#include "allocator/ipc/protocol.h"

#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "allocator/base/formats.h"
#include "millpond/c_api.h"

namespace millpond::internal {
namespace {

constexpr std::size_t kIntegerBytes = 8;

template <typename T>
concept IntegerField = std::is_integral_v<T> || std::is_enum_v<T>;

// Each overload calls `visit` with the fields of a structure, in their order on the wire.
template <typename Message, typename Visit>
requires requires(Message message) { message.TieFields(); }
void VisitFields(Message& message, Visit& visit) { std::apply(visit, message.TieFields()); }

void VisitFields(ClientStatus& client, auto& visit) {
  visit(client.name, client.live_bytes, client.peak_live_bytes, client.allocations);
}

void VisitFields(FailureRecord& failure, auto& visit) {
  visit(failure.unix_time_seconds, failure.requested_bytes, failure.summary);
}

void VisitFields(Statistics& statistics, auto& visit) {
  const auto visit_value = [&](const char* /*key*/, auto& value) { visit(value); };
  ForEachStatistic(statistics, visit_value);
  ForEachHostStatistic(statistics, visit_value);
  for (std::uint64_t& count : statistics.slow_path_stages) visit(count);
  visit(statistics.backing);
}

void VisitFields(PoolStatus& pool, auto& visit) {
  visit(pool.id, pool.device, pool.device_uuid, pool.is_pinned_host, pool.is_default,
        pool.limit_bytes, pool.quota_bytes, pool.statistics, pool.clients, pool.recent_failures);
}

class FieldWriter {
 public:
  void operator()(auto&&... fields) { (Append(fields), ...); }
  std::string TakeOutput() { return std::move(output_); }

 private:
  template <typename T>
  void Append(T& value) {
    if constexpr (IntegerField<T>) {
      for (std::size_t i = 0; i < kIntegerBytes; ++i) {
        output_ += static_cast<char>(static_cast<std::uint64_t>(value) >> (8 * i));
      }
    } else {
      VisitFields(value, *this);
    }
  }
  template <std::size_t kSize>
  void Append(std::array<char, kSize>& value) {
    output_.append(value.data(), kSize);
  }
  void Append(std::string& value) {
    (*this)(value.size());
    output_ += value;
  }
  template <typename T>
  void Append(std::optional<T>& value) {
    (*this)(value.has_value());
    if (value) Append(*value);
  }
  template <typename T>
  void Append(std::vector<T>& values) {
    (*this)(values.size());
    for (T& value : values) Append(value);
  }

  std::string output_;
};

// After an error, is_valid() is false and every further field is empty or 0.
class FieldReader {
 public:
  explicit FieldReader(std::string_view input) : input_(input) {}
  void operator()(auto&... fields) { (Consume(fields), ...); }
  bool is_valid() const { return is_valid_; }
  bool is_at_end() const { return input_.empty(); }

 private:
  std::string_view ConsumeBytes(std::uint64_t count) {
    is_valid_ = is_valid_ && count <= input_.size();
    const std::string_view bytes = input_.substr(0, is_valid_ ? count : 0);
    input_.remove_prefix(bytes.size());
    return bytes;
  }
  template <IntegerField T>
  T ConsumeInteger() {
    const std::string_view bytes = ConsumeBytes(kIntegerBytes);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    is_valid_ = is_valid_ && static_cast<std::uint64_t>(static_cast<T>(value)) == value;
    return is_valid_ ? static_cast<T>(value) : T{};
  }
  template <typename T>
  void Consume(T& value) {
    if constexpr (IntegerField<T>) {
      value = ConsumeInteger<T>();
    } else {
      VisitFields(value, *this);
    }
  }
  template <std::size_t kSize>
  void Consume(std::array<char, kSize>& value) {
    ConsumeBytes(kSize).copy(value.data(), kSize);
  }
  void Consume(std::string& value) { value = ConsumeBytes(ConsumeInteger<std::uint64_t>()); }
  template <typename T>
  void Consume(std::optional<T>& value) {
    if (ConsumeInteger<bool>()) Consume(value.emplace());
  }
  // The count is not trusted: the vector grows only as far as the input has elements.
  template <typename T>
  void Consume(std::vector<T>& values) {
    for (auto count = ConsumeInteger<std::uint64_t>(); count > 0 && is_valid_; --count) {
      Consume(values.emplace_back());
    }
  }

  std::string_view input_;
  bool is_valid_ = true;
};

template <std::size_t kIndex = 0>
std::optional<IpcMessage> ParseFields(std::uint64_t type_index, FieldReader& reader) {
  if constexpr (kIndex == std::variant_size_v<IpcMessage>) {
    return std::nullopt;
  } else {
    if (type_index != kIndex) return ParseFields<kIndex + 1>(type_index, reader);
    std::variant_alternative_t<kIndex, IpcMessage> message;
    reader(message);
    if (!reader.is_valid() || !reader.is_at_end()) return std::nullopt;
    return message;
  }
}

}  // namespace

std::string SerializeMessage(IpcMessage message) {
  FieldWriter writer;
  writer(kProtocolVersion, message.index());
  std::visit(writer, message);
  return writer.TakeOutput();
}

std::optional<IpcMessage> ParseMessage(std::string_view bytes) {
  FieldReader reader(bytes);
  std::uint64_t version = 0;
  std::uint64_t type_index = 0;
  reader(version, type_index);
  return version == kProtocolVersion ? ParseFields(type_index, reader) : std::nullopt;
}

std::string FormatTicket(const ExportTicket& ticket) {
  return absl::StrFormat(MILLPOND_TICKET_START "%d:%x:%x:%x:%x", kProtocolVersion, ticket.server_id,
                         ticket.block.pool_id, ticket.block.address, ticket.block.serial);
}

std::optional<ExportTicket> ParseTicket(std::string_view text) {
  const std::vector<std::string> fields = absl::StrSplit(std::string(text), ':');
  ExportTicket ticket;
  if (fields.size() != 5 || !absl::SimpleHexAtoi(fields[1], &ticket.server_id) ||
      !absl::SimpleHexAtoi(fields[2], &ticket.block.pool_id) ||
      !absl::SimpleHexAtoi(fields[3], &ticket.block.address) ||
      !absl::SimpleHexAtoi(fields[4], &ticket.block.serial) || FormatTicket(ticket) != text) {
    return std::nullopt;
  }
  return ticket;
}

}  // namespace millpond::internal
