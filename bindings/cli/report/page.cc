// Serializes ReportData as the JSON that page.js renders.
#include "bindings/cli/report/page.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "bindings/cli/report/address_map.h"
#include "bindings/cli/report/block_groups.h"
#include "bindings/cli/report/stacks.h"

namespace millpond::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kTemplate =
#include "page.html.inc"
    ;

constexpr std::array kFormatNames = {"trace", "pytorch-snapshot", "rmm-log", "failure-snapshot",
                                     "pytorch-profile"};
constexpr std::array kPoolStateNames = {"peak", "failure", "recorded-failure"};
constexpr std::size_t kMaxFailureMarks = 100;

Json DescribeGroups(const BlockGroups& groups, Grouping grouping) {
  Json largest = Json::array();
  for (const BlockGroup& group : groups.largest) {
    largest.push_back({{"name", group.name},
                       {"label", group.label},
                       {"bytes", group.bytes},
                       {"blocks", group.blocks}});
    if (grouping == Grouping::kStack) largest.back()["headline"] = SummarizeStack(group.name);
  }
  const BlockGroup& rest = groups.rest;
  return {{"largest", largest},
          {"rest", {{"count", groups.rest_count}, {"bytes", rest.bytes}, {"blocks", rest.blocks}}}};
}

// A cell refers to its names by index into `names`, and to its block groups by rank.
Json DescribeMap(const Trace& trace, BlockGrouper& grouper, std::span<const SnapshotBlock> blocks,
                 std::span<const BlockGroups> groups) {
  Json names = Json::array();
  absl::flat_hash_map<std::string, std::size_t> name_indices;
  const auto intern_name = [&](const std::string& name) {
    const auto [found, is_new] = name_indices.try_emplace(name, names.size());
    if (is_new) names.push_back(name);
    return found->second;
  };
  Json cells = Json::array();
  for (const MapCell& cell : BuildAddressMap(blocks)) {
    Json result = {{"address", absl::StrFormat("%#x", cell.address)},
                   {"bytes", cell.bytes},
                   {"blocks", cell.blocks}};
    if (cell.starts_range) result["starts_range"] = true;
    if (const SnapshotBlock& largest_block = cell.largest_live; largest_block.size > 0) {
      result["names"] = {intern_name(FormatStreamName(largest_block.stream_id)),
                         intern_name(SummarizeStack(trace.names[largest_block.label.client])),
                         intern_name(SummarizeStack(trace.names[largest_block.label.stack]))};
      for (std::size_t i = 0; i < groups.size(); ++i) {
        const std::vector<BlockGroup>& largest = groups[i].largest;
        const auto found =
            std::ranges::find(largest, grouper.GetGroupKey(largest_block, static_cast<Grouping>(i)),
                              &BlockGroup::key);
        result["ranks"].push_back(found == largest.end() ? -1 : found - largest.begin());
      }
    }
    cells.push_back(std::move(result));
  }
  return {{"cells", cells}, {"names", names}};
}

std::vector<BlockGroups> GroupBlocksByEachKey(BlockGrouper& grouper, const PoolState& pool_state) {
  std::vector<BlockGroups> groups(kGroupingNames.size());
  for (std::size_t i = 0; i < groups.size(); ++i) {
    groups[i] = grouper.GroupBlocks(pool_state.blocks, static_cast<Grouping>(i));
  }
  return groups;
}

Json DescribeRun(const AllocatorRun& run) {
  const RunResult& run_result = run.run_result;
  const emulator::Counts counts = run_result.counts.value_or(emulator::Counts{});
  return {{"allocator", run.allocator},
          {"failure", run_result.failure ? Json(*run_result.failure) : Json()},
          {"rows_done", run_result.rows_done},
          {"peak_held_bytes", run_result.peak_held_bytes},
          {"memory_calls", counts.memory_calls},
          {"stream_waits", counts.stream_waits},
          {"host_syncs", counts.host_syncs},
          {"violations", run_result.violations.count},
          {"ignores_streams", run_result.ignores_streams},
          {"held", run.held_bytes.points()}};
}

Json DescribeMetadata(const TraceMetadata& metadata, const ReportData& report) {
  Json result = {{"format", kFormatNames.at(static_cast<std::size_t>(metadata.format))},
                 {"device_name", metadata.device_name},
                 {"explanation", metadata.explanation},
                 {"stages_tried", metadata.attempted_stages},
                 {"peak_held_bytes", metadata.peak_held_bytes},
                 {"held", report.recorded_held_bytes.points()},
                 {"early_rows", metadata.prefix_row_count},
                 {"failure_count", metadata.failures.size()},
                 {"failures", Json::array()}};
  const std::size_t mark_count = std::min(metadata.failures.size(), kMaxFailureMarks);
  for (const FailedRequest& request : std::span(metadata.failures).last(mark_count)) {
    result["failures"].push_back({{"row", request.row}, {"bytes", request.bytes}});
  }
  return result;
}

Json SummarizeReport(const Trace& trace, const ReportData& report,
                     std::span<const BlockGroups> groups) {
  const Statistics& pool = report.pool_state.statistics;
  Json summary = {{"moment",
                   {{"kind", kPoolStateNames.at(static_cast<std::size_t>(report.pool_state.kind))},
                    {"rows_done", report.pool_state.rows_done},
                    {"live_bytes", pool.live_bytes},
                    {"live_blocks", pool.live_blocks},
                    {"cached_bytes", pool.cached_bytes},
                    {"pending_bytes", pool.pending_bytes},
                    {"held_bytes", pool.held_bytes}}},
                  {"slow_path_stages", Json::array()}};
  for (std::size_t i = 0; i < groups.size(); ++i) {
    summary["holders"][kGroupingNames.at(i)] = DescribeGroups(groups[i], static_cast<Grouping>(i));
  }
  for (const StageHistory& stage : report.stages) {
    summary["slow_path_stages"].push_back({{"name", stage.name}, {"count", stage.count}});
  }
  if (const TraceMetadata& recorded = trace.metadata;
      recorded.overflow_count > 0 || report.overflow_allocations > 0) {
    summary["host_overflow"] = {{"recorded_allocations", recorded.overflow_count},
                                {"recorded_bytes", recorded.overflow_bytes},
                                {"first_recorded_row", recorded.first_overflow_row},
                                {"replayed_allocations", report.overflow_allocations},
                                {"replayed_peak_bytes", report.peak_overflow_bytes}};
  }
  if (report.failed_request_replay) {
    const FailedRequest& request = trace.metadata.failures.back();
    summary["failed_request_replay"] = {{"requested_bytes", request.bytes},
                                        {"capacity_bytes", *request.capacity},
                                        {"served", !report.failed_request_replay->failure}};
  }
  return summary;
}

}  // namespace

Json SummarizeReport(const Trace& trace, const ReportData& report) {
  BlockGrouper grouper(trace);
  return SummarizeReport(trace, report, GroupBlocksByEachKey(grouper, report.pool_state));
}

std::string MakePage(const std::string& title, const Trace& trace, const Setup& setup,
                     const ReportData& report) {
  BlockGrouper grouper(trace);
  const std::vector<BlockGroups> groups = GroupBlocksByEachKey(grouper, report.pool_state);
  Json data = SummarizeReport(trace, report, groups);
  data.update({{"title", title},
               {"version", MILLPOND_VERSION},
               {"options", setup.allocator.options},
               {"capacity_bytes", setup.capacity.value_or(setup.emulation.capacity)},
               {"rows", trace.rows.size()},
               {"rows_per_point", Series::GetRowsPerPoint(trace.rows.size())},
               {"streams", trace.stream_count},
               {"peak_live_bytes", trace.peak_live_bytes},
               {"warnings", trace.warnings},
               {"live", report.live_bytes.points()},
               {"metadata", DescribeMetadata(trace.metadata, report)},
               {"map", DescribeMap(trace, grouper, report.pool_state.blocks, groups)},
               {"runs", Json::array()},
               {"unavailable_allocators", Json::array()}});
  if (trace.metadata.format == Format::kTorchSnapshot) {
    data["metadata"]["map"] = DescribeMap(trace, grouper, trace.metadata.blocks, groups);
  }
  for (std::size_t i = 0; i < report.stages.size(); ++i) {
    const StageHistory& stage = report.stages[i];
    data["slow_path_stages"][i].update({{"first_row", stage.first_row},
                                        {"last_row", stage.last_row},
                                        {"runs", stage.runs.points()}});
  }
  for (const AllocatorRun& run : report.runs) data["runs"].push_back(DescribeRun(run));
  for (const auto& [allocator, reason] : report.unavailable_allocators) {
    data["unavailable_allocators"].push_back({{"allocator", allocator}, {"reason", reason}});
  }
  // Escaping "<" prevents a name from closing the script element.
  const std::string text = absl::StrReplaceAll(
      data.dump(-1, ' ', false, Json::error_handler_t::replace), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kTemplate, {{"%DATA%", text}});
}

}  // namespace millpond::bench
