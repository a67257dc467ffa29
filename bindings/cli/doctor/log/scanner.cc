#include "bindings/cli/doctor/log/scanner.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "bindings/cli/doctor/log/numbers.h"

namespace millpond::doctor {
namespace {

// The search distance for Phrase::required and Phrase::excluded.
constexpr std::size_t kNearbyBytes = 200;
constexpr std::size_t kMaxQuoteBytes = 480;

Text GetSurroundingText(Text text, std::size_t offset, std::size_t bytes_before,
                        std::size_t bytes_after) {
  const std::size_t begin = offset - std::min(offset, bytes_before);
  return text.substr(begin, offset - begin + bytes_after);
}

// std::string_view::find is faster than Abseil's search on such short text.
template <typename Strings>
bool ContainsAny(Text text, const Strings& strings) {
  return std::ranges::any_of(strings, [&](Text needle) {
    return std::string_view(text.data(), text.size()).find(needle.data(), 0, needle.size()) !=
           std::string_view::npos;
  });
}

// Advice and source code mention errors that have not occurred.
bool IsOnlyMentioned(Text text, std::size_t offset) {
  static constexpr auto kBefore = std::to_array<Text>(
      {"if you ", "to avoid", "to prevent", "in case of", "may cause", "may lead to", "except "});
  static constexpr auto kAfter = std::to_array<Text>({"\" in ", "' in "});
  return ContainsAny(GetSurroundingText(text, offset, 48, 0), kBefore) ||
         (ContainsAny(GetSurroundingText(text, offset, 48, 0),
                      std::array<Text, 2>{"if \"", "if '"}) &&
          ContainsAny(GetSurroundingText(text, offset, 0, 64), kAfter));
}

std::string FormatQuote(const Line& line, std::size_t offset) {
  const std::size_t bytes_before =
      offset < kMaxQuoteBytes - kNearbyBytes ? offset : kNearbyBytes / 2;
  const Text excerpt = line.text.substr(offset - bytes_before, kMaxQuoteBytes);
  return absl::StrCat("line ", line.number, ": ", excerpt.front() == '\n' ? "" : "...",
                      absl::StripAsciiWhitespace(excerpt), excerpt.back() == '\n' ? "" : "...");
}

}  // namespace

LogScanner::LogScanner() : last_lines_(GetLogPatterns().size()) {
  for (std::size_t index = 0; index < GetLogPatterns().size(); ++index) {
    for (const Phrase& phrase : GetLogPatterns()[index].phrases) {
      if (phrase.text.size() < PhraseMatcher::kMinPhraseBytes) {
        throw std::logic_error(
            absl::StrCat("Phrase is shorter than kMinPhraseBytes: ", phrase.text));
      }
      matcher_.AddPhrase(phrase.text, entries_.size());
      entries_.push_back({index, &phrase});
    }
  }
}

void LogScanner::ScanLine(const Line& line) {
  if (line.text.size() < PhraseMatcher::kMinPhraseBytes) return;
  if (line.begin == 0) ++display_line_count_;
  lowercase_line_.resize(line.text.size());
  // Unlike absl::AsciiStrToLower, this is vectorized.
  std::ranges::transform(line.text, lowercase_line_.data(), [](char byte) {
    return static_cast<char>(byte >= 'A' && byte <= 'Z' ? byte | ' ' : byte);
  });
  is_progress_line_ = false;
  unknown_failure_in_line_.reset();
  matcher_.FindMatches(
      lowercase_line_, line.begin, line.end,
      [&](std::size_t id, std::size_t offset) { RecordMatch(entries_[id], line, offset); });
  if (is_progress_line_) ++step_count_;
  if (unknown_failure_in_line_ && last_failure_line_ != line.number) {
    const auto [pattern, offset] = *unknown_failure_in_line_;
    unknown_failure_ = MakeMatch(*pattern, line, offset);
  }
}

const PatternMatch* LogScanner::FindMatch(PatternRole role) const {
  const auto found = std::ranges::find_if(
      matches_, [&](const PatternMatch& match) { return match.pattern->role == role; });
  return found != matches_.end() ? &*found : nullptr;
}

std::uint64_t LogScanner::GetLastLine(PatternRole role) const {
  std::uint64_t last_line = 0;
  for (std::size_t index = 0; index < last_lines_.size(); ++index) {
    if (GetLogPatterns()[index].role == role) last_line = std::max(last_line, last_lines_[index]);
  }
  return last_line;
}

PatternMatch LogScanner::MakeMatch(const LogPattern& pattern, const Line& line,
                                   std::size_t offset) const {
  return {.pattern = &pattern,
          .line = line.number,
          .display_line = display_line_count_,
          .steps_before = step_count_,
          .context = std::string(
              GetSurroundingText(lowercase_line_, offset, kNearbyBytes, Line::kContextBytes)),
          .quote = FormatQuote(line, offset)};
}

// Takes one sample per iteration, because usage also grows while a model loads.
void LogScanner::RecordUsageSample(const Phrase& phrase, std::size_t offset) {
  if (step_count_ == steps_at_usage_sample_) return;
  const std::optional<double> usage =
      ParseNumberAfter(GetSurroundingText(lowercase_line_, offset, 0, kNearbyBytes), {phrase.text});
  if (!usage) return;
  usage_growth_count_ = *usage > last_usage_ ? usage_growth_count_ + 1 : 0;
  last_usage_ = *usage;
  steps_at_usage_sample_ = step_count_;
}

void LogScanner::RecordMatch(const Entry& entry, const Line& line, std::size_t offset) {
  const LogPattern& pattern = GetLogPatterns()[entry.pattern_index];
  const Phrase& phrase = *entry.phrase;
  std::uint64_t& last_line = last_lines_[entry.pattern_index];
  const bool is_first = last_line == 0;
  if (pattern.role == PatternRole::kUnknownOutOfMemory && unknown_failure_in_line_) return;
  const Text nearby_text =
      GetSurroundingText(lowercase_line_, offset, kNearbyBytes, phrase.text.size() + kNearbyBytes);
  if (ContainsAny(nearby_text, phrase.excluded) ||
      (!phrase.required.empty() && !ContainsAny(nearby_text, phrase.required)) ||
      (is_first && IsOnlyMentioned(lowercase_line_, offset))) {
    return;
  }
  if (pattern.role == PatternRole::kUnknownOutOfMemory) {
    unknown_failure_in_line_.emplace(&pattern, offset);
    return;
  }
  last_line = line.number;
  is_progress_line_ |= pattern.role == PatternRole::kProgress;
  if (IsFailure(pattern.role)) {
    steps_at_failure_ = step_count_;
    last_failure_line_ = line.number;
  }
  if (is_first) {
    matches_.push_back(MakeMatch(pattern, line, offset));
  } else if (pattern.role == PatternRole::kPinningCall && last_failure_line_ == 0) {
    *std::ranges::find(matches_, &pattern, &PatternMatch::pattern) =
        MakeMatch(pattern, line, offset);
  }
  if (pattern.role == PatternRole::kUsageSample && last_failure_line_ == 0)
    RecordUsageSample(phrase, offset);
}

}  // namespace millpond::doctor
