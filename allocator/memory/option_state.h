#pragma once

#include <string_view>

#include "millpond/options.h"

namespace millpond::internal {

// A pool's options, and whether an adapter's default may still change `allow_unrecorded_uses`.
class OptionState {
 public:
  const Options& options() const { return options_; }

  void Replace(const Options& options) {
    options.Validate();
    is_use_policy_explicit_ |= options.allow_unrecorded_uses != options_.allow_unrecorded_uses;
    options_ = options;
  }

  void Update(std::string_view text) {
    Options inverted = options_;
    inverted.allow_unrecorded_uses = !options_.allow_unrecorded_uses;
    options_ = options_.With(text);
    // The two agree only if `text` sets the option, possibly to the value that it already had.
    is_use_policy_explicit_ |=
        inverted.With(text).allow_unrecorded_uses == options_.allow_unrecorded_uses;
  }

  void AllowUnrecordedUsesByDefault() {
    options_.allow_unrecorded_uses |= !is_use_policy_explicit_;
  }

 private:
  Options options_;
  bool is_use_policy_explicit_ = false;
};

}  // namespace millpond::internal
