#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/trace/input.h"

namespace millpond::bench {

// A CSV row reader that accepts spreadsheet dialects and truncated files. Throws Error
// (kInvalidArgument) with the cause; the caller adds the line number.
class Table {
 public:
  struct Column {
    Text name;
    std::size_t index = 0;
  };

  explicit Table(Input& input) : input_(input) {}

  // Tries each separator on each row, skipping title rows, until `is_header` returns true.
  bool FindHeader(const std::function<bool()>& is_header);
  // Valid only while the current row is the header.
  std::optional<Column> FindColumn(Text name) const;
  // Excludes the header's last field from the column count.
  void DropLastColumn() { --column_count_; }
  void AllowLineEndsInQuotes() { allows_quoted_newlines_ = true; }

  // Skips empty rows. Returns false at the end of the file.
  bool ReadNextRow();
  std::size_t line() const { return line_; }
  std::size_t size() const { return fields_.size(); }
  // Strips enclosing quotes. Returns empty text if `index` is out of range.
  Text GetField(std::size_t index) const;
  Text operator[](const Column& column) const { return GetField(column.index); }
  std::uint64_t GetNumber(const Column& column) const;
  // Unescapes doubled quotes and converts line endings to LF.
  std::string GetString(const Column& column) const;

  // Whether the file ends in this row without a newline, so that its last field may be truncated.
  bool is_unterminated() const { return is_unterminated_; }
  bool ends_in_quotes() const { return ends_in_quotes_; }
  std::string FormatTruncationWarning() const;

 private:
  Text PeekRow();
  std::size_t SplitRow(Text text);
  std::size_t SkipQuoted(Text text, std::size_t position);
  void ConsumeRow(Text text, std::size_t length);
  bool ConsumeTrailingZeros(Text text, std::size_t length);
  std::size_t CountFilledFields() const;

  Input& input_;
  char separator_ = ',';
  std::size_t column_count_ = 0;
  bool allows_quoted_newlines_ = false;
  std::size_t line_ = 1;
  std::size_t next_line_ = 1;
  std::size_t quoted_newline_count_ = 0;
  bool is_unterminated_ = false;
  bool ends_in_quotes_ = false;
  std::vector<Text> fields_;
};

}  // namespace millpond::bench
