// The frameworks and launchers that the doctor identifies in a log, with advice in their settings.
#pragma once

#include <utility>
#include <vector>

#include "bindings/cli/doctor/log/patterns.h"

namespace millpond::doctor {

struct Framework {
  Text name;
  Text base;                         // The framework that it runs on, whose advice is the default.
  bool is_launcher = false;          // Its advice is added to that of the job's framework.
  bool preallocates = false;         // Reserves most of the device at startup.
  bool has_kv_cache = false;         // Fills a fraction of the device with a KV cache.
  bool raises_memory_error = false;  // Reports device failures as MemoryError or std::bad_alloc.
  std::vector<Phrase> phrases;
  std::vector<std::pair<Cause, Text>> advice;

  bool UsesPyTorch() const { return name == "PyTorch" || base == "PyTorch"; }
};

// If a log matches several frameworks, the first in this list applies.
const std::vector<Framework>& GetFrameworks();

// Returns an empty string if neither `framework` nor its base has advice for `cause`.
Text GetFrameworkAdvice(const Framework& framework, Cause cause);

}  // namespace millpond::doctor
