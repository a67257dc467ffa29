#include "bench/trace/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxLineBytes = 64 * kKiB;
constexpr std::size_t kMaxLinesBeforeHeader = 100;
constexpr Text kSeparators = ",;\t|";
constexpr Text kByteOrderMark = "\xEF\xBB\xBF";
constexpr const char* kLineTooLongMessage = "the line is longer than 64 KiB";

bool IsLineEnd(char c) { return c == '\n' || c == '\r'; }

}  // namespace

Text Table::PeekRow() {
  const std::size_t max_bytes = kMaxLineBytes + 2;
  return input_.Peek(max_bytes).substr(0, max_bytes);
}

std::size_t Table::SkipQuoted(Text text, std::size_t position) {
  const std::size_t initial_newline_count = quoted_newline_count_;
  for (++position; position < text.size(); ++position) {
    if (text[position] == '"') {
      if (++position == text.size()) return position;
      if (text[position] == '"') continue;
      // Otherwise an unmatched quote would merge all rows up to the next quote into one field.
      if (quoted_newline_count_ > initial_newline_count && text[position] != separator_ &&
          !absl::ascii_isspace(text[position])) {
        ThrowInvalidArgument("a quote is not closed");
      }
      return position;
    } else if (IsLineEnd(text[position])) {
      if (!allows_quoted_newlines_) return position;
      if (text.substr(position, 2) != "\r\n") ++quoted_newline_count_;
    }
  }
  ends_in_quotes_ = true;
  return position;
}

// Splits the first row of `text` into fields_, and returns the row's length.
std::size_t Table::SplitRow(Text text) {
  fields_.clear();
  quoted_newline_count_ = 0;
  ends_in_quotes_ = false;
  for (std::size_t position = 0;; ++position) {
    while (position < text.size() && text[position] == ' ') ++position;
    const std::size_t start = position;
    if (position < text.size() && text[position] == '"') position = SkipQuoted(text, position);
    while (position < text.size() && text[position] != separator_ && !IsLineEnd(text[position]))
      ++position;
    fields_.push_back(absl::StripAsciiWhitespace(Text(text.data() + start, position - start)));
    if (position == text.size() || text[position] != separator_) return position;
  }
}

void Table::ConsumeRow(Text text, std::size_t length) {
  if (length > kMaxLineBytes)
    ThrowInvalidArgument(ends_in_quotes_ ? "a quote is not closed" : kLineTooLongMessage);
  is_unterminated_ = length == text.size();
  input_.Skip(length + (is_unterminated_ ? 0 : text.substr(length, 2) == "\r\n" ? 2 : 1));
  next_line_ += 1 + quoted_newline_count_;
}

std::size_t Table::CountFilledFields() const {
  std::size_t count = fields_.size();
  while (count > 0 && GetField(count - 1).empty()) --count;
  return count;
}

bool Table::FindHeader(const std::function<bool()>& is_header) {
  if (absl::StartsWith(PeekRow(), kByteOrderMark)) input_.Skip(kByteOrderMark.size());
  for (Text text; !(text = PeekRow()).empty() && next_line_ <= kMaxLinesBeforeHeader + 1;) {
    line_ = next_line_;
    const std::size_t length = SplitRow(text);
    ConsumeRow(text, length);
    if (absl::StrContains(text.substr(0, length), '\0')) {
      ThrowInvalidArgument("this is UTF-16 or binary; save it as UTF-8 CSV");
    }
    for (const char separator : kSeparators) {
      separator_ = separator;
      SplitRow(text);
      fields_.resize(column_count_ = CountFilledFields());
      if (is_header()) return true;
    }
    if (absl::StartsWithIgnoreCase(text, "alloc,")) break;
  }
  return false;
}

std::optional<Table::Column> Table::FindColumn(Text name) const {
  std::optional<Column> column;
  for (std::size_t index = 0; index < fields_.size(); ++index) {
    if (!absl::EqualsIgnoreCase(GetField(index), name)) continue;
    if (column) ThrowInvalidArgument("two columns are named " + Quote(name));
    column = {name, index};
  }
  return column;
}

// After a power failure, the end of a file can be filled with zero bytes.
bool Table::ConsumeTrailingZeros(Text text, std::size_t length) {
  if (length < text.size() || text.back() != '\0') return false;
  input_.Skip(length);
  for (Text rest; !(rest = input_.Peek(1)).empty(); input_.Skip(rest.size())) {
    if (rest.find_first_not_of('\0') != Text::npos) ThrowInvalidArgument(kLineTooLongMessage);
  }
  fields_.clear();
  return is_unterminated_ = true;
}

bool Table::ReadNextRow() {
  for (Text text; !(text = PeekRow()).empty();) {
    line_ = next_line_;
    const std::size_t length = SplitRow(text);
    if (ConsumeTrailingZeros(text, length)) return true;
    ConsumeRow(text, length);
    const std::size_t field_count = CountFilledFields();
    if (field_count > column_count_) {
      ThrowInvalidArgument(
          absl::StrFormat("%d fields, but the header has %d", field_count, column_count_));
    }
    if (field_count > 0) return true;
  }
  return false;
}

Text Table::GetField(std::size_t index) const {
  if (index >= fields_.size()) return {};
  const Text field = fields_[index];
  if (field.size() < 2 || field.front() != '"' || field.back() != '"') return field;
  return absl::StripAsciiWhitespace(field.substr(1, field.size() - 2));
}

std::uint64_t Table::GetNumber(const Column& column) const {
  const Text field = GetField(column.index);
  std::uint64_t number = 0;
  // Data frames write 4096.0 in an integer column that has missing values.
  if (absl::SimpleAtoi(absl::StripSuffix(field, ".0"), &number)) return number;
  ThrowInvalidArgument(field.empty()
                           ? absl::StrFormat("the %s field is empty", column.name)
                           : absl::StrFormat("the %s field is %s, not an unsigned decimal integer",
                                             column.name, Quote(field)));
}

std::string Table::GetString(const Column& column) const {
  const Text field = GetField(column.index);
  if (field.empty() || fields_[column.index].front() != '"') return std::string(field);
  return absl::StrReplaceAll(field, {{"\"\"", "\""}, {"\r\n", "\n"}, {"\r", "\n"}});
}

std::string Table::FormatTruncationWarning() const {
  return absl::StrFormat(
      "the file is truncated in line %d, which is ignored. If that row is complete, %s", line_,
      ends_in_quotes_ ? "close its quote" : "end it with a newline");
}

}  // namespace millpond::bench
