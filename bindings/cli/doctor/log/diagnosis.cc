#include "bindings/cli/doctor/log/diagnosis.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "bindings/cli/doctor/log/frameworks.h"
#include "bindings/cli/doctor/log/json_unescaper.h"
#include "bindings/cli/doctor/log/log_context.h"
#include "bindings/cli/doctor/log/out_of_memory.h"
#include "bindings/cli/doctor/log/reader.h"

namespace millpond::doctor {
namespace {

using Failures = std::span<const PatternMatch* const>;

// A tentative failure within this many lines of the end, with no later progress, counts as fatal.
constexpr std::uint64_t kTailLineCount = 3;
// A retry message belongs to a failure that is at most this many lines before it.
constexpr std::uint64_t kMaxRetryLineDistance = 5;

// Whether the failure is a library status that has many unrelated causes.
bool IsAmbiguousStatus(const PatternMatch& failure) {
  return failure.pattern->role == PatternRole::kFailure &&
         std::ranges::count(failure.pattern->causes, Cause::kLibraryOutOfMemory) > 0;
}

bool IsInstallationError(const PatternMatch& failure) {
  const Cause cause = failure.pattern->causes.front();
  return cause >= Cause::kCudnnVersion && cause <= Cause::kWrongHeaders;
}

// Whether `later` narrows down the causes of `failure`. A kernel's assertion is printed
// asynchronously, so it can follow the error that it caused.
bool IsMoreSpecific(const PatternMatch& later, const PatternMatch& failure) {
  const std::vector<Cause>& current_causes = failure.pattern->causes;
  const std::vector<Cause>& later_causes = later.pattern->causes;
  if (later.pattern->role == PatternRole::kSecondaryError) return false;
  if (failure.pattern->role == PatternRole::kSecondaryError) return true;
  if (later_causes.size() >= current_causes.size()) return false;
  if (std::ranges::count(current_causes, later_causes.front()) > 0) return true;
  return IsAmbiguousStatus(failure) &&
         later.steps_before < failure.steps_before + kMinRunningStepCount &&
         (later.pattern->role == PatternRole::kStickyError ||
          later_causes.front() == Cause::kJobTooLarge);
}

std::vector<Finding> FindCauses(const LogScanner& log, Failures failures) {
  const PatternMatch* first = failures.front();
  const PatternMatch* most_specific = first;
  for (const PatternMatch* later : failures.subspan(1)) {
    if (!IsMoreSpecific(*later, *most_specific)) continue;
    if (first->pattern->role == PatternRole::kSecondaryError) first = later;
    most_specific = later;
  }
  CandidateCauses candidates(*most_specific);
  candidates.AddEvidence(*first);
  WeighEvidence(log, *first, *most_specific, candidates);
  std::vector<Finding> findings = candidates.RankCauses();
  std::vector<const Framework*> frameworks = DetectLaunchers(log);
  if (const Framework* framework = DetectFramework(log))
    frameworks.insert(frameworks.begin(), framework);
  for (Finding& finding : findings) {
    for (const Framework* framework : frameworks) {
      const Text advice = GetFrameworkAdvice(*framework, finding.cause);
      const bool has_both = !finding.details.empty() && !advice.empty();
      absl::StrAppend(&finding.details, has_both ? " " : "", advice);
    }
  }
  return findings;
}

// The job recovered if it made progress before `next`. It also recovered if `failure` is an
// installation error, which TensorFlow logs on import, and `next` can only occur in a running job.
bool HasRecovered(const PatternMatch& failure, const PatternMatch& next) {
  return next.steps_before >= failure.steps_before + kMinRunningStepCount ||
         (IsInstallationError(failure) && !IsInstallationError(next) && !IsAmbiguousStatus(next));
}

// Returns the number of leading failures from which the job recovered.
std::size_t CountRecoveredFailures(Failures failures) {
  std::size_t recovered = 0;
  const PatternMatch* last = failures.front();
  for (std::size_t next = 1;
       next < failures.size() && last->pattern->role == PatternRole::kRecoverableFailure; ++next) {
    if (failures[next]->pattern->role == PatternRole::kSecondaryError) continue;
    if (HasRecovered(*last, *failures[next])) recovered = next;
    last = failures[next];
  }
  return recovered;
}

bool IsQuoted(const Report& report, const LogScanner& log, const PatternMatch& match) {
  return std::ranges::any_of(log.matches(), [&](const PatternMatch& other) {
    const auto contains_quote = [&](const std::vector<std::string>& quotes) {
      return std::ranges::count(quotes, other.quote) > 0;
    };
    return other.display_line == match.display_line &&
           (contains_quote(report.secondary_errors) ||
            std::ranges::any_of(report.findings, contains_quote, &Finding::evidence));
  });
}

std::vector<const PatternMatch*> ListFailures(const LogScanner& log, std::uint64_t line_count) {
  std::vector<const PatternMatch*> failures;
  for (const PatternMatch& match : log.matches()) {
    if (IsFailure(match.pattern->role) && match.pattern->role != PatternRole::kTentativeFailure)
      failures.push_back(&match);
  }
  const PatternMatch* tentative = log.FindMatch(PatternRole::kTentativeFailure);
  const bool has_ended =
      log.GetLastLine(PatternRole::kTentativeFailure) + kTailLineCount >= line_count ||
      log.FindMatch(PatternRole::kOtherError) != nullptr;
  if (failures.empty() && tentative != nullptr && log.steps_since_failure() == 0 && has_ended)
    failures.push_back(tentative);
  return failures;
}

// Whether the program first finished starting after `line`, and never crashed.
bool HasStartedAfter(const LogScanner& log, std::uint64_t line) {
  const PatternMatch* startup = log.FindMatch(PatternRole::kStartupSucceeded);
  return startup != nullptr && startup->line > line &&
         log.FindMatch(PatternRole::kOtherError) == nullptr;
}

// Whether the program announced a retry or finished starting after its last failure, and then
// logged no error.
bool HasRetrySucceeded(const LogScanner& log, Failures failures, std::uint64_t line_count) {
  const std::uint64_t last_error_line =
      std::max({log.last_failure_line(), log.GetLastLine(PatternRole::kOtherError),
                log.unknown_failure() ? log.unknown_failure()->line : 0});
  const std::uint64_t retry_line = log.GetLastLine(PatternRole::kRetry);
  const bool has_retried = retry_line >= last_error_line && retry_line < line_count &&
                           retry_line <= last_error_line + kMaxRetryLineDistance;
  return (has_retried || HasStartedAfter(log, last_error_line)) &&
         std::ranges::all_of(failures, [](const PatternMatch* match) {
           const PatternRole role = match->pattern->role;
           return (role == PatternRole::kRecoverableFailure ||
                   role == PatternRole::kTentativeFailure) &&
                  !IsInstallationError(*match);
         });
}

void DiagnoseMatches(const LogScanner& log, std::uint64_t line_count, Report& report) {
  const std::vector<const PatternMatch*> failures = ListFailures(log, line_count);
  const std::optional<PatternMatch>& unknown = log.unknown_failure();
  const auto is_import_warning = [](const PatternMatch* match) {
    return match->pattern->role == PatternRole::kRecoverableFailure && IsInstallationError(*match);
  };
  if (unknown && std::ranges::all_of(failures, is_import_warning) &&
      !HasRetrySucceeded(log, {}, line_count)) {
    report.unrecognized_error = unknown->quote;
    report.notes.push_back(
        "This out-of-memory error is not recognised, and may concern host or device memory: " +
        unknown->quote);
    return;
  }
  if (failures.empty()) {
    if (const PatternMatch* other = log.FindMatch(PatternRole::kOtherError)) {
      report.notes.push_back("The log has an error that matches no known GPU failure, at " +
                             other->quote);
    }
    return;
  }
  if (HasRetrySucceeded(log, failures, line_count)) {
    report.notes.push_back("The job retried and continued after a failure, at " +
                           failures.front()->quote);
    return;
  }
  const Failures recovered = Failures(failures).first(CountRecoveredFailures(failures));
  const Failures fatal = Failures(failures).subspan(recovered.size());
  report.findings = FindCauses(log, fatal);
  if (!recovered.empty()) {
    report.notes.push_back("The job continued after an earlier failure, at " +
                           recovered.front()->quote);
  } else if (log.steps_since_failure() >= kMinRunningStepCount) {
    report.notes.emplace_back("The job appears to have continued after this failure.");
  }
  if (std::ranges::all_of(fatal, [](auto* match) {
        return match->pattern->role == PatternRole::kSecondaryError;
      })) {
    report.notes.emplace_back(
        "This error usually results from an earlier one, which is not in the log. Capture the "
        "job's standard error "
        "from its start (2>&1; for a notebook, the server's console).");
  }
  for (const PatternMatch* match : fatal) {
    if (!IsQuoted(report, log, *match)) report.secondary_errors.push_back(match->quote);
  }
}

}  // namespace

std::optional<Report> DiagnoseLog(int descriptor, const std::string& name) {
  LogScanner log;
  LineSplitter splitter([&](const Line& line) { log.ScanLine(line); });
  std::optional<JsonUnescaper> unescaper;
  bool is_empty = true;
  ReadText(descriptor, name, [&](Text chunk) {
    if (is_empty && JsonUnescaper::LooksLikeJson(chunk)) unescaper.emplace(chunk);
    is_empty &= chunk.empty();
    splitter.AddChunk(unescaper ? unescaper->Unescape(chunk) : chunk);
  });
  splitter.Finish();
  if (is_empty) return std::nullopt;

  Report report{.facts = {{"Log", absl::StrCat(name, ", ", splitter.line_count(),
                                               splitter.line_count() == 1 ? " line" : " lines")}}};
  if (const Framework* framework = DetectFramework(log)) {
    report.facts.push_back({"Framework", std::string(framework->name)});
  }
  if (const std::optional<double> capability = ParseComputeCapability(log)) {
    report.facts.push_back({"Compute capability", absl::StrFormat("%.1f", *capability)});
  }
  for (const Framework* launcher : DetectLaunchers(log))
    report.facts.push_back({"Launcher", std::string(launcher->name)});
  report.is_log_diagnosis = true;
  DiagnoseMatches(log, splitter.line_count(), report);
  if (log.FindMatch(PatternRole::kMemoryRecording) != nullptr) {
    report.notes.push_back(absl::StrCat("This is a memory snapshot or trace. ", kReportAdvice));
  }
  if (report.findings.empty() && splitter.LooksBinary()) {
    ThrowInvalidArgument(name + " is binary or compressed, not the text of a log.");
  }
  return report;
}

}  // namespace millpond::doctor
