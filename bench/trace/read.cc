#include "bench/trace/read.h"

#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "allocator/base/errors.h"
#include "allocator/base/formats.h"
#include "bench/trace/csv.h"
#include "bench/trace/failure_snapshot.h"
#include "bench/trace/input.h"
#include "bench/trace/torch_profile.h"
#include "bench/trace/torch_snapshot.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr Text kOldPickleMessage =
    "is a pickle of protocol 0 or 1. Save it with protocol 2 or later.";
constexpr std::array<std::pair<Text, Text>, 9> kUnsupportedFormats = {{
    {"\x1f\x8b", "is compressed twice. Pipe it through zcat, and pass - as the trace."},
    {"\x28\xb5\x2f\xfd", "is compressed. Pipe it through zstdcat, and pass - as the trace."},
    {"\xfd\x37zXZ", "is compressed. Pipe it through xzcat, and pass - as the trace."},
    {"PK\x03\x04",
     "is a zip archive, as torch.save and spreadsheets write. Save a snapshot with "
     "torch.cuda.memory._dump_snapshot, or a table as CSV."},
    {"(dp0\n", kOldPickleMessage},
    {"(lp0\n", kOldPickleMessage},
    {Text("}q\0", 3), kOldPickleMessage},
    {Text("]q\0", 3), kOldPickleMessage},
    {"version https://git-lfs", "is a Git LFS pointer file. Run git lfs pull."},
}};

// Whether the first two JSON tokens start with the two bytes of `tokens`.
bool StartsWithJson(Text text, Text tokens) {
  text = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  return absl::ConsumePrefix(&text, tokens.substr(0, 1)) &&
         absl::StartsWith(absl::StripLeadingAsciiWhitespace(text), tokens.substr(1));
}

bool IsTorchProfile(Input& input) {
  if (StartsWithJson(input.Peek(kKiB), "[{")) return true;
  if (!StartsWithJson(input.Peek(kKiB), "{\"")) return false;
  // The job's metadata precedes the events.
  const Text header = input.Peek(64 * kKiB);
  return (absl::StrContains(header, "\"traceEvents\"") ||
          absl::StrContains(header, "\"schemaVersion\"")) &&
         !absl::StrContains(header, absl::StrCat("\"", internal::kSnapshotFormat, "\""));
}

}  // namespace

Trace ReadTrace(const std::string& path, std::optional<std::size_t> gpu) {
  Input input(path);
  const Text prefix = input.Peek(kKiB);
  if (absl::StartsWith(prefix, "\x80")) return ReadTorchSnapshot(input, gpu);
  for (const auto& [magic, message] : kUnsupportedFormats) {
    if (absl::StartsWith(prefix, magic))
      ThrowInvalidArgument(absl::StrCat(input.path(), " ", message));
  }
  if (StartsWithJson(prefix, "[[")) {
    ThrowInvalidArgument(input.path() +
                         " is a JSON table, such as a memory timeline, which has no addresses. "
                         "Export the profile with export_chrome_trace.");
  }
  if (IsTorchProfile(input)) return ReadTorchProfile(input, gpu);
  if (gpu)
    ThrowInvalidArgument(input.path() +
                         " is not a PyTorch snapshot or profile, so --gpu does not apply.");
  return StartsWithJson(input.Peek(kKiB), "{\"") ? ReadFailureSnapshot(input) : ReadCsvTrace(input);
}

}  // namespace millpond::bench
