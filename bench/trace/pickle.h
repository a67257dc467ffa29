#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "bench/trace/input.h"

namespace millpond::bench {

// Parses the built-in data types of a Python pickle of protocol 2 to 5. It rejects classes and
// calls, so it cannot execute code. Containers are stored in a flat array and referenced by index,
// so nesting and cycles need no recursion. Memory use and traversal time are linear in the file
// size. Throws Error (kInvalidArgument).
class Pickle {
 public:
  enum class Kind : std::uint8_t { kNone, kInteger, kText, kList, kDict, kOther };

  // Tuples and sets have kind kList, and bytes objects have kind kText.
  struct Value {
    Kind kind : 4;
    // The value of an integer, or the index of a text or container.
    std::int64_t number : 60;
  };

  explicit Pickle(Input& input);

  Value root() const { return root_; }
  Text GetText(Value text) const;
  std::span<const Value> GetItems(Value list);
  // Returns kind kNone if `key` is absent.
  Value Find(Value dict, Text key) const;

 private:
  class Interpreter;

  std::string text_buffer_;
  std::deque<std::size_t> text_starts_ = {0};
  std::deque<std::vector<Value>> containers_;  // A dict's keys and values alternate.
  Value root_{};
  std::size_t remaining_visits_ = 0;
};

}  // namespace millpond::bench
