#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "absl/strings/match.h"
#include "bindings/cli/doctor/report.h"

namespace millpond::doctor {

// Searches for many phrases at once. Most offsets cost one multiplication and one load.
class PhraseMatcher {
 public:
  static constexpr std::size_t kMinPhraseBytes = sizeof(std::uint64_t);

  // `phrase` must outlive this object and have at least kMinPhraseBytes bytes.
  void AddPhrase(Text phrase, std::size_t id) {
    std::uint16_t& slot = slots_[HashPrefix(phrase.data())];
    if (slot == 0) {
      slot = buckets_.size();
      buckets_.emplace_back();
    }
    buckets_[slot].push_back({phrase, id});
  }

  // Calls `on_match(id, offset)` for each phrase that starts in [begin, end).
  template <typename Callback>
  void FindMatches(Text text, std::size_t begin, std::size_t end, const Callback& on_match) const {
    const std::uint16_t* const slots = slots_.data();
    for (std::size_t offset = begin; offset < end && offset + kMinPhraseBytes <= text.size();
         ++offset) {
      const std::uint16_t slot = slots[HashPrefix(text.data() + offset)];
      if (slot == 0) [[likely]] {
        continue;
      }
      for (const Entry& entry : buckets_[slot]) {
        if (absl::StartsWith(text.substr(offset), entry.phrase)) on_match(entry.id, offset);
      }
    }
  }

 private:
  static constexpr int kHashBits = 15;

  struct Entry {
    Text phrase;
    std::size_t id;
  };

  static std::size_t HashPrefix(const char* start) {
    std::uint64_t prefix = 0;
    std::memcpy(&prefix, start, sizeof prefix);
    return prefix * 0x9e3779b97f4a7c15 >> (64 - kHashBits);
  }

  std::vector<std::uint16_t> slots_ = std::vector<std::uint16_t>(1 << kHashBits);
  std::vector<std::vector<Entry>> buckets_{1};  // Index 0 means no bucket.
};

}  // namespace millpond::doctor
