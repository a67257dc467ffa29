#include "bindings/cli/doctor/log/millpond_messages.h"

#include <array>
#include <utility>

#include "absl/strings/match.h"

namespace millpond::doctor {
namespace {

using enum Cause;
using enum PatternRole;

// The out-of-memory message of release 0.2.0 has no cause tag, so its advice identifies the cause.
constexpr auto kUntaggedAdvice = std::to_array<std::pair<Text, Cause>>({
    {"use a smaller batch or model, or free what", kJobTooLarge},
    {"see nvidia-smi, and close or cap them", kOtherProcessesUseMemory},
    {"raise the limit or fraction that caps it", kLimitTooLow},
    {"allocate long-lived blocks first", kFragmentation},
    {"check how its size is computed", kRequestExceedsDevice},
    {"leave it more headroom", kLibraryOutOfMemory},
    {"destroy those no longer needed", kHeldByGraphs},
    {"synchronise and call makeroom", kCapture},
    {"pin less at a time, or free", kPinnedMemory},
    {"install one matching set", kMixedLibraries},
});

// Matches a message by the tag of `causes.front()`, or by one of `phrases`. The tag on the "Cause:"
// line of an out-of-memory message is excluded: that message is matched by its first line.
LogPattern MakeTaggedPattern(PatternRole role, std::vector<Cause> causes,
                             std::vector<Phrase> phrases) {
  phrases.push_back({internal::FormatCauseTag(causes.front()), {}, {"cause:  ["}});
  return {role, std::move(causes), std::move(phrases)};
}

}  // namespace

// These phrases also match logs of release 0.2.0, so they must not change. A message of a tagged
// pattern may be reworded freely if it includes FormatCauseTag() of the pattern's first cause.
std::vector<LogPattern> MakeMillpondPatterns() {
  return {
      {kRecoverableFailure, {kJobTooLarge, kOtherProcessesUseMemory}, {{"out of memory on gpu "}}},
      {kRecoverableFailure, {kPinnedMemory}, {{"out of pinned host memory"}}},
      {kMillpondAdvice, {}, {{"cause:  [millpond:"}, {"  to do: "}}},
      // The free memory is parsed from "SIZE is free" on the same line.
      {kFreeAtFailure, {}, {{"gpu memory is not the likely cause"}}},
      MakeTaggedPattern(kFailure, {kOtherProcessesUseMemory},
                        {{"no room even for a cuda context"}}),
      MakeTaggedPattern(kFailure, {kForked}, {{"cuda cannot be used in a process forked"}}),
      MakeTaggedPattern(kFailure, {kBadArgument}, {{"an argument is wrong or not supported"}}),
      MakeTaggedPattern(kFailure, {kWrongDevice}, {{"there is no gpu ", {"this process sees"}}}),
      MakeTaggedPattern(kFailure, {kCudnnVersion}, {{"but millpond needs cudnn"}}),
      MakeTaggedPattern(kFailure, {kMixedLibraries}, {{"the library does not suit the driver"}}),
      MakeTaggedPattern(kFailure, {kMissingLibrary},
                        {{"millpond cannot load cu"}, {"it is damaged, or of another version"}}),
      MakeTaggedPattern(kRecoverableFailure, {kNoDriver},
                        {{"millpond cannot load the nvidia driver"}}),
      MakeTaggedPattern(kRecoverableFailure, {kOldDriver}, {{"the nvidia driver is too old"}}),
      MakeTaggedPattern(kRecoverableFailure, {kBrokenDriver, kNoDevice, kNoDriver, kOldDriver},
                        {{"the nvidia driver cannot start"}}),
  };
}

std::optional<Cause> ParseMillpondCause(Text context) {
  for (const internal::CauseInfo& info : internal::GetAllCauses()) {
    if (absl::StrContains(context, internal::FormatCauseTag(info.cause))) return info.cause;
  }
  // Where the advice lists alternatives, the first is the cause.
  std::optional<Cause> first_cause;
  std::size_t first_offset = Text::npos;
  for (const auto& [advice, cause] : kUntaggedAdvice) {
    if (const std::size_t offset = context.find(advice); offset < first_offset) {
      first_cause = cause;
      first_offset = offset;
    }
  }
  return first_cause;
}

}  // namespace millpond::doctor
