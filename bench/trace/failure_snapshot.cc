#include "bench/trace/failure_snapshot.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/base/formats.h"
#include "millpond/size.h"

namespace millpond::bench {
namespace {

using ParseEvent = nlohmann::json::parse_event_t;

constexpr std::size_t kMaxSnapshotBytes = kGiB;
constexpr std::size_t kMaxEventCount = 10'000;
constexpr int kMaxDepth = 16;
constexpr std::size_t kMaxExplanationLength = 16 * kKiB;
constexpr std::size_t kMaxNameLength = 100;
constexpr const char* kNotSnapshotMessage =
    "this JSON file is not a snapshot written by the oom_snapshot option, nor a PyTorch profiler "
    "export";

const nlohmann::json& GetMember(const nlohmann::json& object, const char* key) {
  if (!object.contains(key)) ThrowInvalidArgument("the snapshot has no key " + Quote(key));
  return object[key];
}

std::uint64_t GetNumber(const nlohmann::json& object, const char* key) {
  const nlohmann::json& value = GetMember(object, key);
  if (!value.is_number_unsigned()) ThrowInvalidArgument(Quote(key) + " is not an unsigned integer");
  return value;
}

std::string GetString(const nlohmann::json& object, const char* key, std::size_t max_length) {
  const nlohmann::json& value = GetMember(object, key);
  if (!value.is_string()) ThrowInvalidArgument(Quote(key) + " is not a string");
  return value.get_ref<const std::string&>().substr(0, max_length);
}

// Consumes each block during parsing, so that no JSON tree is built for the blocks and a truncated
// file still opens.
class SnapshotReader {
 public:
  Trace Read(Text text) && {
    try {
      const auto on_event = [this](int depth, ParseEvent event, nlohmann::json& value) {
        return HandleEvent(depth, event, value);
      };
      std::ignore = nlohmann::json::parse(text.begin(), text.end(), on_event);
    } catch (const nlohmann::json::parse_error& error) {
      if (error.byte <= text.size())
        ThrowInvalidArgument(absl::StrFormat("invalid JSON at byte %d", error.byte));
      if (key_ != "blocks") ThrowInvalidArgument("the snapshot is truncated before its blocks");
      builder_.Warn(
          absl::StrFormat("the file is truncated after %d blocks", metadata_.blocks.size()));
      header_["blocks"] = nlohmann::json::array();
    } catch (const nlohmann::json::out_of_range&) {
      ThrowInvalidArgument("a number is out of range");
    }
    if (!is_snapshot_) ThrowInvalidArgument(kNotSnapshotMessage);
    ReadHeader();
    return std::move(builder_).Finish();
  }

 private:
  // Returns whether the parser should keep the value.
  bool HandleEvent(int depth, ParseEvent event, nlohmann::json& value) {
    const bool is_in_blocks = depth >= 2 && key_ == "blocks";
    if (depth > kMaxDepth ||
        ++(is_in_blocks ? block_event_count_ : header_event_count_) > kMaxEventCount) {
      ThrowInvalidArgument(
          absl::StrFormat("%s: its depth exceeds %d, or one section has over %d values",
                          kNotSnapshotMessage, kMaxDepth, kMaxEventCount));
    }
    if (is_in_blocks && depth == 2 && event != ParseEvent::object_start) {
      if (event != ParseEvent::object_end) ThrowInvalidArgument("a block is not an object");
      ReadBlock(value);
      block_event_count_ = 0;
      return false;
    }
    if (depth == 1 && event == ParseEvent::key) {
      key_ = value;
    } else if (depth == 1 && event != ParseEvent::object_start &&
               event != ParseEvent::array_start) {
      if (key_ == "format") is_snapshot_ = value == internal::kSnapshotFormat;
      header_[key_] = value;
      // Checked before the blocks if possible, because a newer version may change their format.
      if (is_snapshot_ && header_.contains("version")) {
        internal::RequireKnownVersion("snapshot", GetNumber(header_, "version"),
                                      internal::kSnapshotVersion);
      }
    }
    return true;
  }

  void ReadBlock(const nlohmann::json& record) {
    const std::string state = GetString(record, "state", kMaxNameLength);
    const auto* name = std::ranges::find(internal::kBlockStateNames, state);
    if (name == internal::kBlockStateNames.end())
      ThrowInvalidArgument("a block's state is " + Quote(state));
    SnapshotBlock block{.address = GetNumber(record, "address"),
                        .size = GetNumber(record, "size"),
                        .state = static_cast<BlockState>(name - internal::kBlockStateNames.begin()),
                        .stream_id = record.contains("stream") ? GetNumber(record, "stream") : 0};
    block_bytes_ += block.size;
    // Remapped pages count at two addresses.
    if (block.size > kLargestRequest || block_bytes_ > 2 * kLargestRequest) {
      ThrowInvalidArgument("the blocks add up to more than " + FormatSize(kLargestRequest));
    }
    if (block.state == BlockState::kLive) {
      block.requested = GetNumber(record, "requested");
      block.label = {InternField(record, "client"), InternField(record, "stack")};
      builder_.Alloc(builder_.trace().rows.size(), block.requested, block.stream_id, block.label);
    }
    ValidateBlock(block);
    metadata_.blocks.push_back(block);
  }

  std::uint32_t InternField(const nlohmann::json& record, const char* key) {
    return record.contains(key) ? builder_.InternName(GetString(record, key, kMaxExplanationLength))
                                : 0;
  }

  void ReadHeader() {
    if (GetNumber(header_, "version") == 0) ThrowInvalidArgument("0 is not a valid version");
    if (!GetMember(header_, "blocks").is_array()) ThrowInvalidArgument("'blocks' is not a list");
    metadata_.format = Format::kFailureSnapshot;
    metadata_.device_name = GetString(header_, "device_name", kMaxNameLength);
    metadata_.explanation = GetString(header_, "explanation", kMaxExplanationLength);
    internal::ForEachStatistic(metadata_.statistics, [&](const char* key, auto& statistic) {
      statistic = GetNumber(GetMember(header_, "statistics"), key);
    });
    metadata_.peak_held_bytes = metadata_.statistics.peak_held_bytes;
    for (const nlohmann::json& stage : GetMember(header_, "rungs")) {
      metadata_.slow_path_stages.emplace_back(GetString(stage, "name", kMaxNameLength),
                                              GetNumber(stage, "count"));
      if (GetMember(stage, "tried") == true)
        metadata_.attempted_stages.push_back(metadata_.slow_path_stages.back().first);
    }

    // `millpond snapshot` records no failure.
    if (metadata_.explanation.empty()) return;
    const Trace& trace = builder_.trace();
    const FailedRequest request{trace.rows.size(), GetNumber(header_, "requested_bytes"),
                                trace.stream_ids.empty() ? 0 : trace.stream_ids.front()};
    metadata_.failures.push_back(request);
    metadata_.is_failed_request_a_row = true;
    builder_.Alloc(request.row, std::min(request.bytes, kLargestRequest - trace.peak_live_bytes),
                   request.stream_id);
  }

  TraceBuilder builder_;
  TraceMetadata& metadata_ = builder_.metadata();
  nlohmann::json header_ = nlohmann::json::object();  // Its "blocks" array is empty.
  std::string key_;
  bool is_snapshot_ = false;
  std::size_t header_event_count_ = 0;
  std::size_t block_event_count_ = 0;
  std::size_t block_bytes_ = 0;
};

}  // namespace

Trace ReadFailureSnapshot(Input& input) {
  try {
    if (input.file_size() > kMaxSnapshotBytes ||
        input.Peek(kMaxSnapshotBytes + 1).size() > kMaxSnapshotBytes) {
      ThrowInvalidArgument("a snapshot is at most 1 GiB");
    }
    return SnapshotReader().Read(input.Peek(0));
  } catch (const Error& error) {
    ThrowInvalidArgument(absl::StrFormat("%s: %s.", input.path(), error.what()));
  }
}

}  // namespace millpond::bench
