#pragma once

#include "bindings/cli/doctor/log/candidate_causes.h"

namespace millpond::doctor {

// Narrows down `candidates` by Millpond's message, the sizes in another allocator's, or a call that
// pins host memory, and otherwise by the rest of the log. `failure` is the most specific report of
// `first_failure`.
void WeighEvidence(const LogScanner& log, const PatternMatch& first_failure,
                   const PatternMatch& failure, CandidateCauses& candidates);

}  // namespace millpond::doctor
