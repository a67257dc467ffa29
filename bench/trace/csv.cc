#include "bench/trace/csv.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/base/formats.h"
#include "bench/trace/rmm_log.h"
#include "bench/trace/table.h"
#include "millpond/error.h"

namespace millpond::bench {
namespace {

class TraceReader {
 public:
  explicit TraceReader(Table& table) : table_(table) {}

  bool ParseHeader() {
    // Checked first, because a newer version may have different columns.
    const std::optional<std::size_t> version_index = ReadVersion();
    for (Table::Column* column : {&op_, &id_, &bytes_, &stream_}) {
      const std::optional<Table::Column> found = table_.FindColumn(column->name);
      if (!found) return false;
      *column = *found;
    }
    client_ = table_.FindColumn("client");
    stack_ = table_.FindColumn("stack");
    if (client_ || stack_) table_.AllowLineEndsInQuotes();
    if (version_index == table_.size() - 1) table_.DropLastColumn();
    return true;
  }

  Trace Read() && {
    while (table_.ReadNextRow()) {
      if (table_.is_unterminated() && MayBeTruncated()) {
        builder_.Warn(table_.FormatTruncationWarning());
        // If no allocation precedes the row, its parse error is the more useful message.
        if (builder_.trace().slot_count > 0) break;
        if (table_.size() > 0) ReadRow();
        ThrowInvalidArgument(table_.FormatTruncationWarning());
      }
      ReadRow();
    }
    if (builder_.trace().slot_count == 0) {
      if (builder_.metadata().failures.empty())
        ThrowInvalidArgument("the trace has no allocations");
      // The job's first request failed, so that request is the whole workload.
      const Trace failed = std::move(builder_).Finish();
      Trace request_only = TruncateAtFailure(failed, {0, failed.metadata.failures.back().bytes});
      request_only.metadata.failures = {{0, request_only.peak_live_bytes}};
      request_only.metadata.is_failed_request_a_row = true;
      request_only.warnings.clear();
      return request_only;
    }
    return std::move(builder_).Finish();
  }

 private:
  std::optional<std::size_t> ReadVersion() {
    const Text key = internal::kTraceVersionKey;
    for (std::size_t index = 0; index < table_.size(); ++index) {
      const Text field = table_.GetField(index);
      if (!absl::StartsWithIgnoreCase(field, key)) continue;
      // The row was split at the wrong separator.
      if (field.find_first_of(",;\t|") != Text::npos) break;
      if (!absl::SimpleAtoi(field.substr(key.size()), &version_) || version_ == 0) {
        ThrowInvalidArgument(Quote(field) + " is not a valid version");
      }
      internal::RequireKnownVersion("trace", version_, internal::kTraceVersion);
      return index;
    }
    version_ = 1;
    return std::nullopt;
  }

  bool HasOp(Text op) const { return absl::EqualsIgnoreCase(table_[op_], op); }

  void ReadRow() {
    if (HasOp("free")) return builder_.Free(table_.GetNumber(id_), table_.GetNumber(stream_));
    if (HasOp("alloc")) {
      return builder_.Alloc(table_.GetNumber(id_), table_.GetNumber(bytes_),
                            table_.GetNumber(stream_), {InternField(client_), InternField(stack_)});
    }
    if (HasOp("use")) return builder_.Use(table_.GetNumber(id_), table_.GetNumber(stream_));
    if (HasOp("step")) return builder_.Step();
    if (HasOp("oom")) return builder_.AddFailure(table_.GetNumber(bytes_));
    if (HasOp("overflow")) return builder_.AddOverflow(table_.GetNumber(bytes_));
    ThrowInvalidArgument("the op is " + Quote(table_[op_]) +
                         ", not alloc, free, use, step, oom or overflow");
  }

  std::uint32_t InternField(const std::optional<Table::Column>& column) {
    return column ? builder_.InternName(table_.GetString(*column)) : 0;
  }

  // Version 1 allows a last row without a newline, so that row is accepted unless it is a prefix of
  // another valid row.
  bool MayBeTruncated() const {
    if (version_ > 1 || table_.size() == 0 || table_.ends_in_quotes()) return true;
    if (HasOp("step")) return false;
    const std::size_t last = table_.size() - 1;
    if (!HasOp("alloc") && !HasOp("free") && !HasOp("use")) {
      return op_.index >= last &&
             std::ranges::any_of(std::array{"alloc", "free", "use", "step"}, [&](Text op) {
               return absl::StartsWithIgnoreCase(op, table_[op_]);
             });
    }
    if (id_.index >= last || (HasOp("alloc") && bytes_.index >= last)) return true;
    return stream_.index >= last && IsPrefixOfStreamId(table_[stream_]);
  }

  bool IsPrefixOfStreamId(Text digits) const {
    const auto is_prefix_of = [&](std::uint64_t id) {
      const std::string id_text = absl::StrCat(id);
      return id_text.size() > digits.size() && absl::StartsWith(id_text, digits);
    };
    // The recorder numbers streams sequentially, so known_ids.size() is the next id.
    const std::vector<std::uint64_t>& known_ids = builder_.trace().stream_ids;
    return absl::EndsWith(digits, ".") || std::ranges::any_of(known_ids, is_prefix_of) ||
           is_prefix_of(known_ids.size());
  }

  Table& table_;
  TraceBuilder builder_;
  std::uint64_t version_ = 1;
  Table::Column op_{"op"};
  Table::Column id_{"id"};
  Table::Column bytes_{"bytes"};
  Table::Column stream_{"stream"};
  std::optional<Table::Column> client_;
  std::optional<Table::Column> stack_;
};

}  // namespace

Trace ReadCsvTrace(Input& input) {
  Table table(input);
  try {
    TraceReader reader(table);
    bool is_trace = false;
    if (!table.FindHeader(
            [&] { return (is_trace = reader.ParseHeader()) || IsRmmHeader(table); })) {
      ThrowInvalidArgument(
          "no header names the columns op, id, bytes and stream, or an RMM log's Action, Pointer, "
          "Size and Stream");
    }
    return is_trace ? std::move(reader).Read() : ReadRmmLog(table);
  } catch (const Error& error) {
    ThrowInvalidArgument(
        absl::StrFormat("%s, line %d: %s.", input.path(), table.line(), error.what()));
  }
}

void WriteCsvTrace(const Trace& trace, const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "wx");
  if (file == nullptr)
    ThrowInvalidArgument(absl::StrFormat("Cannot write %s: %s.", path, std::strerror(errno)));
  absl::FPrintF(file, "%s", internal::FormatTraceHeader());
  std::vector<std::uint64_t> ids(trace.slot_count);
  std::uint64_t next_id = 0;
  for (const Row& row : trace.rows) {
    if (row.op == Op::kStep) {
      absl::FPrintF(file, "step,,,\n");
    } else if (row.op == Op::kAlloc) {
      absl::FPrintF(file, "alloc,%d,%d,%d\n", ids[row.slot] = next_id++, row.bytes, row.stream);
    } else {
      absl::FPrintF(file, "%s,%d,,%d\n", row.op == Op::kUse ? "use" : "free", ids[row.slot],
                    row.stream);
    }
  }
  const bool has_failed = std::ferror(file) != 0;
  if (std::fclose(file) == 0 && !has_failed) return;
  const std::string reason = std::strerror(errno);
  std::filesystem::remove(path);
  ThrowInvalidArgument(absl::StrFormat("Cannot write %s: %s.", path, reason));
}

}  // namespace millpond::bench
