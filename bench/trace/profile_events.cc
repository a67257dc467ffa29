#include "bench/trace/profile_events.h"

#include <array>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/base/errors.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

constexpr std::size_t kMaxTokenBytes = 16 * kMiB;
constexpr int kMaxProfileDepth = 100;

constexpr auto kIntegerArguments =
    std::to_array<std::pair<Text, std::optional<std::int64_t> ProfileEvent::*>>({
        {"Device Type", &ProfileEvent::device_type},
        {"Device Id", &ProfileEvent::device},
        {"Addr", &ProfileEvent::address},
        {"Bytes", &ProfileEvent::bytes},
        {"Total Allocated", &ProfileEvent::allocated_bytes},
        {"Total Reserved", &ProfileEvent::reserved_bytes},
        {"Sequence number", &ProfileEvent::sequence_number},
    });

class EventParser final : public nlohmann::json::json_sax_t {
 public:
  // Adapts the input to the JSON parser. A default-constructed iterator is the end.
  struct Iterator {
    using iterator_category = std::input_iterator_tag;
    using value_type = char;
    using difference_type = std::ptrdiff_t;
    using pointer = const char*;
    using reference = char;

    char operator*() const { return parser->input_.Peek(1).front(); }
    Iterator& operator++() {
      parser->SkipByte();
      return *this;
    }
    bool operator==(const Iterator& /*end*/) const { return parser->input_.Peek(1).empty(); }

    EventParser* parser = nullptr;
  };

  EventParser(Input& input, const std::function<void(const ProfileEvent&)>& on_event)
      : input_(input), on_event_(on_event) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool number_integer(std::int64_t value) override { return SetInteger(value); }
  bool number_unsigned(std::uint64_t value) override {
    return SetInteger(static_cast<std::int64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override { return SetTime(value); }

  bool string(std::string& value) override {
    token_bytes_ = 0;
    if (!IsInEvent()) return true;
    if (key_ == "name") event_.name = value;
    if (key_ == "cat") event_.category = value;
    if (key_ == "tid") event_.thread = value;
    return true;
  }

  bool key(std::string& value) override {
    token_bytes_ = 0;
    key_ = value;
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (depth_ == 0 || (depth_ == 1 && key_ == "traceEvents")) list_depth_ = depth_ + 1;
    return EnterContainer();
  }

  bool end_array() override {
    if (depth_-- == list_depth_) list_depth_ = 0;
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    if (depth_ == list_depth_) event_ = {};
    return EnterContainer();
  }

  bool end_object() override {
    if (IsInEvent()) on_event_(event_);
    --depth_;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    if (position <= input_.offset())
      ThrowInvalidArgument(absl::StrCat("invalid JSON at byte ", position));
    return false;
  }

 private:
  // The JSON parser buffers all bytes since the start of the last string or number.
  void SkipByte() {
    if (++token_bytes_ > kMaxTokenBytes)
      ThrowInvalidArgument("a JSON value is longer than " + FormatSize(kMaxTokenBytes));
    input_.Skip(1);
  }

  bool IsInEvent() const { return list_depth_ > 0 && depth_ == list_depth_ + 1; }

  bool EnterContainer() {
    if (++depth_ > kMaxProfileDepth)
      ThrowInvalidArgument(absl::StrCat("the JSON depth exceeds ", kMaxProfileDepth));
    return true;
  }

  bool SetTime(double value) {
    token_bytes_ = 0;
    if (IsInEvent() && key_ == "ts") event_.start_time = value;
    if (IsInEvent() && key_ == "dur") event_.duration = value;
    return true;
  }

  bool SetInteger(std::int64_t value) {
    if (IsInEvent() && key_ == "tid") event_.thread = absl::StrCat(value);
    for (const auto& [name, field] : kIntegerArguments) {
      if (depth_ == list_depth_ + 2 && key_ == name) event_.*field = value;
    }
    return SetTime(static_cast<double>(value));
  }

  Input& input_;
  const std::function<void(const ProfileEvent&)>& on_event_;
  ProfileEvent event_;
  std::string key_;
  int depth_ = 0;
  int list_depth_ = 0;  // The depth inside the list of events, or 0 outside it.
  std::size_t token_bytes_ = 0;
};

}  // namespace

bool ParseProfileEvents(Input& input, const std::function<void(const ProfileEvent&)>& on_event) {
  EventParser parser(input, on_event);
  return nlohmann::json::sax_parse(EventParser::Iterator{&parser}, EventParser::Iterator{},
                                   &parser);
}

}  // namespace millpond::bench
