#include "bindings/cli/doctor/log/candidate_causes.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace millpond::doctor {
namespace {

// The ratio of a candidate's initial weight to that of the previous candidate.
constexpr double kWeightDecay = 0.8;
// Candidates below this fraction of the highest weight are omitted.
constexpr double kMinRelativeWeight = 0.04;

}  // namespace

CandidateCauses::CandidateCauses(const PatternMatch& failure) : evidence_{&failure} {
  for (const Cause cause : failure.pattern->causes) AddCause(cause);
}

bool CandidateCauses::HasCause(Cause cause) const {
  return std::ranges::count(candidates_, cause, &Candidate::cause) > 0;
}

void CandidateCauses::ScaleWeight(Cause cause, double factor, const PatternMatch* evidence) {
  const auto found = std::ranges::find(candidates_, cause, &Candidate::cause);
  if (found == candidates_.end()) return;
  found->weight *= factor;
  if (evidence != nullptr) found->evidence.push_back(evidence);
}

void CandidateCauses::ScaleGpuMemoryWeights(double factor, const PatternMatch* evidence) {
  for (Candidate& candidate : candidates_) {
    if (internal::GetCauseInfo(candidate.cause).is_gpu_memory) candidate.weight *= factor;
  }
  if (evidence != nullptr) AddEvidence(*evidence);
}

void CandidateCauses::SetCause(Cause cause, const PatternMatch& evidence, std::string details) {
  candidates_.clear();
  AddEvidence(evidence);
  AddCause(cause, std::move(details));
}

void CandidateCauses::AddCause(Cause cause, std::string details) {
  const double weight = candidates_.empty() ? 1 : candidates_.back().weight * kWeightDecay;
  candidates_.push_back({cause, weight, std::move(details)});
}

void CandidateCauses::AddCauseBefore(Cause successor, Cause cause, const PatternMatch& evidence) {
  const double weight = std::ranges::find(candidates_, successor, &Candidate::cause)->weight;
  std::erase_if(candidates_, [&](const Candidate& entry) { return entry.cause == cause; });
  candidates_.push_back({cause, weight / std::sqrt(kWeightDecay), "", {&evidence}});
}

void CandidateCauses::SetDetails(Cause cause, const std::string& details) {
  for (Candidate& candidate : candidates_) {
    if (candidate.cause == cause) candidate.details = details;
  }
}

std::vector<Finding> CandidateCauses::RankCauses() const {
  std::vector<Candidate> ranked = candidates_;
  std::ranges::stable_sort(ranked, std::greater(), &Candidate::weight);
  const double min_weight = ranked.front().weight * kMinRelativeWeight;
  const bool has_alternative = ranked.size() > 1 && ranked[1].weight > kExcluded;
  const auto negligible =
      std::find_if(ranked.begin() + (has_alternative ? 2 : 1), ranked.end(),
                   [&](const Candidate& entry) { return entry.weight < min_weight; });
  ranked.erase(negligible, ranked.end());

  std::vector<Finding> findings;
  for (Candidate& candidate : ranked) {
    Finding& finding = findings.emplace_back(
        Finding{candidate.cause, {}, ranked.size() == 1, std::move(candidate.details)});
    candidate.evidence.insert(candidate.evidence.begin(), evidence_.begin(), evidence_.end());
    for (const PatternMatch* entry : candidate.evidence) {
      if (std::ranges::count(finding.evidence, entry->quote) == 0) {
        finding.evidence.push_back(entry->quote);
      }
    }
  }
  return findings;
}

}  // namespace millpond::doctor
