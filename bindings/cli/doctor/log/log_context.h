// Adjusts the weights of a failure's candidate causes using the rest of the log.
#pragma once

#include <optional>

#include "bindings/cli/doctor/log/candidate_causes.h"

namespace millpond::doctor {

// The number of progress lines that shows that a job was running.
inline constexpr std::uint64_t kMinRunningStepCount = 2;

// Each returns null if the log does not contain the information.
const Framework* DetectFramework(const LogScanner& log);
std::optional<double> ParseComputeCapability(const LogScanner& log);

std::vector<const Framework*> DetectLaunchers(const LogScanner& log);

void WeighLogContext(const LogScanner& log, const PatternMatch& failure,
                     CandidateCauses& candidates);

}  // namespace millpond::doctor
