// The result of diagnosing a log or a machine.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "allocator/base/causes.h"

namespace millpond::doctor {

using internal::Cause;
using Text = absl::string_view;

struct Finding {
  Cause cause;
  std::vector<std::string> evidence;
  // False if the evidence is also consistent with other causes.
  bool is_settled = true;
  // Advice specific to this finding, appended to the cause's general advice.
  std::string details;
};

struct Fact {
  std::string name;
  std::string value;
};

// The strings come from untrusted input and may contain arbitrary bytes.
struct Report {
  bool is_log_diagnosis = false;  // If true, the findings are candidate causes of one failure.
  std::vector<Fact> facts;
  std::vector<Finding> findings;   // Most likely first.
  std::string unrecognized_error;  // Quotes an out-of-memory error that has no pattern.
  std::vector<std::string> secondary_errors;
  std::vector<std::string> notes;
};

}  // namespace millpond::doctor
