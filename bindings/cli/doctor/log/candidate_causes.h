#pragma once

#include <string>
#include <vector>

#include "bindings/cli/doctor/log/scanner.h"

namespace millpond::doctor {

// The weight factor for a cause that the evidence rules out.
inline constexpr double kExcluded = 0;

// The possible causes of one failure, weighted by the other evidence in the log.
class CandidateCauses {
 public:
  explicit CandidateCauses(const PatternMatch& failure);

  bool HasCause(Cause cause) const;
  void AddEvidence(const PatternMatch& evidence) { evidence_.push_back(&evidence); }

  // These multiply weights by `factor`, and ignore causes that are not candidates.
  void ScaleWeight(Cause cause, double factor, const PatternMatch* evidence = nullptr);
  void ScaleGpuMemoryWeights(double factor, const PatternMatch* evidence = nullptr);

  // Replaces all candidates with `cause`. `details` is appended to its advice.
  void SetCause(Cause cause, const PatternMatch& evidence, std::string details = "");
  // Adds a candidate with a lower weight than the last one.
  void AddCause(Cause cause, std::string details = "");
  // Adds `cause` with a weight just above that of the candidate `successor`.
  void AddCauseBefore(Cause successor, Cause cause, const PatternMatch& evidence);
  void SetDetails(Cause cause, const std::string& details);

  // Returns the candidates by descending weight, omitting those of negligible weight. The result
  // has one element, which is settled, only if all other candidates have been excluded.
  std::vector<Finding> RankCauses() const;

 private:
  struct Candidate {
    Cause cause;
    double weight;
    std::string details;
    std::vector<const PatternMatch*> evidence;
  };

  std::vector<const PatternMatch*> evidence_;  // Shared by all candidates.
  std::vector<Candidate> candidates_;
};

}  // namespace millpond::doctor
