#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bindings/cli/doctor/log/line_splitter.h"
#include "bindings/cli/doctor/log/patterns.h"
#include "bindings/cli/doctor/log/phrase_matcher.h"

namespace millpond::doctor {

// The first occurrence of a pattern in a log. For kPinningCall, the last before any failure.
struct PatternMatch {
  const LogPattern* pattern = nullptr;
  std::uint64_t line = 0;
  std::uint64_t display_line = 0;  // Like `line`, but carriage returns also count.
  std::uint64_t steps_before = 0;  // The number of progress lines before the match.
  std::string context;             // The lowercase text around the phrase.
  std::string quote;               // The original text, prefixed with the line number.
};

// Keeps only the first match of each pattern, so memory use is independent of the log's size.
class LogScanner {
 public:
  LogScanner();

  void ScanLine(const Line& line);

  // In log order.
  const std::vector<PatternMatch>& matches() const { return matches_; }
  const PatternMatch* FindMatch(PatternRole role) const;
  // These return 0 if there is no match.
  std::uint64_t GetLastLine(PatternRole role) const;
  std::uint64_t last_failure_line() const { return last_failure_line_; }
  // The last out-of-memory error that no failure pattern matches.
  const std::optional<PatternMatch>& unknown_failure() const { return unknown_failure_; }
  // The number of consecutive iterations, up to the last, in which the logged usage grew.
  std::uint64_t usage_growth_count() const { return usage_growth_count_; }
  std::uint64_t steps_since_failure() const { return step_count_ - steps_at_failure_; }

 private:
  struct Entry {
    std::size_t pattern_index;
    const Phrase* phrase;
  };

  void RecordMatch(const Entry& entry, const Line& line, std::size_t offset);
  PatternMatch MakeMatch(const LogPattern& pattern, const Line& line, std::size_t offset) const;
  void RecordUsageSample(const Phrase& phrase, std::size_t offset);

  PhraseMatcher matcher_;
  std::vector<Entry> entries_;
  std::vector<std::uint64_t> last_lines_;  // Indexed by pattern. 0 if it has no match.
  std::vector<PatternMatch> matches_;
  std::string lowercase_line_;
  std::uint64_t last_failure_line_ = 0;
  std::optional<PatternMatch> unknown_failure_;
  std::optional<std::pair<const LogPattern*, std::size_t>> unknown_failure_in_line_;
  double last_usage_ = 0;
  std::uint64_t steps_at_usage_sample_ = 0;
  std::uint64_t usage_growth_count_ = 0;
  std::uint64_t display_line_count_ = 0;
  std::uint64_t step_count_ = 0;
  std::uint64_t steps_at_failure_ = 0;
  bool is_progress_line_ = false;
};

}  // namespace millpond::doctor
