#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

// A line, or one part of a very long line. Consecutive parts overlap to provide context.
struct Line {
  // The maximum distance between a matched phrase and the rest of its message.
  static constexpr std::size_t kContextBytes = 700;

  std::uint64_t number = 0;  // As grep -n counts.
  Text text;                 // A whole line has a newline at each end.
  std::size_t begin = 0;     // Matches that start in [begin, end) belong to this part.
  std::size_t end = 0;
};

// Splits text into lines in bounded memory, removing terminal escapes and control bytes. A carriage
// return ends a line without advancing the line number.
class LineSplitter {
 public:
  explicit LineSplitter(std::function<void(const Line&)> on_line) : on_line_(std::move(on_line)) {}

  void AddChunk(Text chunk);
  void Finish() { EndLine(); }

  std::uint64_t line_count() const { return last_line_number_; }
  bool LooksBinary() const;

 private:
  enum class Escape { kNone, kStarted, kControlSequence, kCommand };

  void AddPrintable(Text printable);
  void AddControl(char byte);
  void SkipEscape(char byte);
  void EndLine();
  void ReplaceNonBreakingSpaces();

  std::function<void(const Line&)> on_line_;
  std::string line_ = "\n";
  std::size_t begin_ = 0;
  std::uint64_t line_number_ = 1;
  std::uint64_t last_line_number_ = 0;
  Escape escape_ = Escape::kNone;
  std::uint64_t printable_bytes_ = 0;
  std::uint64_t control_bytes_ = 0;
  std::uint64_t nul_bytes_ = 0;
};

}  // namespace millpond::doctor
