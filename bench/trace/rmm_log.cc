#include "bench/trace/rmm_log.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "bench/trace/address_log.h"

namespace millpond::bench {
namespace {

constexpr std::uint64_t kLegacyStream = 1;
constexpr std::uint64_t kPerThreadStream = 2;

// Null is "0x0", "0" or "(nil)", as RMM's versions print it.
std::uint64_t ParseHandle(const Table& table, const Table::Column& column) {
  const Text field = table[column];
  std::uint64_t handle = 0;
  if (field == "(nil)" || absl::SimpleHexAtoi(field, &handle)) return handle;
  ThrowInvalidArgument(
      absl::StrFormat("the %s field is %s, not a hexadecimal number", column.name, Quote(field)));
}

}  // namespace

bool IsRmmHeader(const Table& table) {
  return table.FindColumn("Action") && table.FindColumn("Pointer") && table.FindColumn("Size") &&
         table.FindColumn("Stream");
}

Trace ReadRmmLog(Table& table) {
  const std::optional<Table::Column> thread = table.FindColumn("Thread");
  const Table::Column action = *table.FindColumn("Action");
  const Table::Column pointer = *table.FindColumn("Pointer");
  const Table::Column size = *table.FindColumn("Size");
  const Table::Column stream = *table.FindColumn("Stream");
  const auto has_action = [&](Text name) { return absl::EqualsIgnoreCase(table[action], name); };
  const auto read_stream = [&]() -> std::uint64_t {
    const std::uint64_t handle = ParseHandle(table, stream);
    if (handle == kPerThreadStream && thread) return GetPerThreadStreamId(table.GetNumber(*thread));
    return handle == kLegacyStream ? 0 : handle;
  };

  TraceBuilder builder;
  builder.metadata().format = Format::kRmmLog;
  AddressLog log;
  while (table.ReadNextRow()) {
    if (table.is_unterminated()) {
      builder.Warn(table.FormatTruncationWarning());
    } else if (has_action("allocate failure")) {
      log.AddFailure(table.GetNumber(size), read_stream(), std::nullopt);
    } else if (!has_action("allocate") && !has_action("free")) {
      ThrowInvalidArgument("the Action is " + Quote(table[action]) +
                           ", not allocate, free or allocate failure");
    } else if (AddressLog::Block block{ParseHandle(table, pointer), table.GetNumber(size),
                                       read_stream()};
               block.address == 0) {
      if (block.bytes > 0) ThrowInvalidArgument("Pointer is null, but Size is not 0");
    } else if (has_action("free")) {
      log.Free(block);
    } else {
      if (thread)
        block.label.client = builder.InternName(absl::StrCat("thread ", table.GetNumber(*thread)));
      log.Alloc(block);
    }
  }
  std::move(log).WriteTo(builder);
  if (builder.trace().slot_count == 0) ThrowInvalidArgument("the log has no allocations");
  return std::move(builder).Finish();
}

}  // namespace millpond::bench
