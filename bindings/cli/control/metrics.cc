#include "bindings/cli/control/metrics.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "allocator/base/text.h"
#include "bindings/cli/control/process_list.h"

namespace millpond::cli {
namespace {

// The format escapes only these three characters, so other control characters become spaces.
std::string FormatLabel(const char* name, const std::string& value) {
  std::vector<std::string> lines = absl::StrSplit(value, '\n');
  for (std::string& line : lines) {
    line = absl::StrReplaceAll(internal::SanitizeText(line), {{"\\", "\\\\"}, {"\"", "\\\""}});
  }
  return absl::StrCat(",", name, "=\"", absl::StrJoin(lines, "\\n"), "\"");
}

// Groups samples by metric, as the format requires.
class MetricSet {
 public:
  // A name that ends in _total is a counter. Samples with equal labels are summed, since sanitized
  // names may collide and Prometheus rejects duplicates.
  void Add(const char* name, const char* help, const std::string& labels, std::uint64_t value) {
    Metric& metric = metrics_[absl::StrCat("millpond_", name)];
    metric.help = help;
    metric.values_by_labels[labels] += value;
  }

  std::string Format() const {
    std::string text;
    for (const auto& [name, metric] : metrics_) {
      absl::StrAppendFormat(&text, "# HELP %s %s\n# TYPE %s %s\n", name, metric.help, name,
                            name.ends_with("_total") ? "counter" : "gauge");
      for (const auto& [labels, value] : metric.values_by_labels) {
        absl::StrAppend(&text, name, "{", labels, "} ", value, "\n");
      }
    }
    return text;
  }

 private:
  struct Metric {
    const char* help = "";
    std::map<std::string, std::uint64_t> values_by_labels;
  };
  std::map<std::string, Metric> metrics_;
};

void AddPoolMetrics(MetricSet& metrics, const PoolStatus& pool, const std::string& labels) {
  const auto add = [&](const char* name, std::optional<std::uint64_t> value, const char* help) {
    if (value) metrics.Add(name, help, labels, *value);
  };
  const Statistics& statistics = pool.statistics;
  add("live_bytes", statistics.live_bytes, "Allocated bytes.");
  add("peak_live_bytes", statistics.peak_live_bytes, "The peak of allocated bytes.");
  add("held_bytes", statistics.held_bytes, "Bytes reserved from the driver.");
  add("peak_held_bytes", statistics.peak_held_bytes, "The peak of reserved bytes.");
  add("cached_bytes", statistics.cached_bytes, "Reserved bytes that are free for reuse.");
  add("pending_bytes", statistics.pending_bytes, "Freed bytes that a stream or graph still uses.");
  add("reserved_address_bytes", statistics.reserved_address_bytes, "Virtual address space.");
  add("live_blocks", statistics.live_blocks, "Allocated blocks.");
  add("suspended_bytes", statistics.suspended_bytes, "Device memory that a resume will reserve.");
  add("host_copy_bytes", statistics.host_copy_bytes, "Host memory for suspended contents.");
  add("overflow_bytes", statistics.overflow_bytes, "Bytes in host-backed pages.");
  add("overflow_allocations_total", statistics.overflow_allocations,
      "Requests that host-backed pages served.");
  add("limit_bytes", pool.limit_bytes, "The lowest of the pool's limit, fraction and quota.");
  add("quota_bytes", pool.quota_bytes, "The process's quota on the device.");
  add("allocations_total", statistics.allocations, "Allocations.");
  add("misses_total", statistics.misses, "Requests that entered the slow path.");
  add("failures_total", statistics.failures, "Requests that ran out of memory.");
  add("memory_calls_total", statistics.memory_calls, "Driver calls that map or release memory.");
  add("stream_waits_total", statistics.stream_waits, "Waits for cross-stream reuse.");
  add("host_waits_total", statistics.host_waits, "Times that the pool blocked the host.");
  for (std::size_t i = 0; i < kSlowPathStageCount; ++i) {
    const auto stage = static_cast<SlowPathStage>(i);
    metrics.Add("slow_path_stages_total", "Successful runs of a slow-path stage.",
                labels + FormatLabel("stage", std::string(Name(stage))), statistics.count(stage));
  }
  for (const ClientStatus& client : pool.clients) {
    const std::string client_labels = labels + FormatLabel("client", client.name);
    metrics.Add("client_live_bytes", "Allocated bytes of a client.", client_labels,
                client.live_bytes);
    metrics.Add("client_allocations_total", "Allocations of a client.", client_labels,
                client.allocations);
  }
}

}  // namespace

std::string FormatMetrics(const std::vector<ProcessStatus>& processes) {
  MetricSet metrics;
  for (const ProcessStatus& process : processes) {
    const std::string pid_label = absl::StrCat("pid=\"", process.pid, "\"");
    metrics.Add("process_up", "1 if the process responded, 0 if it is stopped or unresponsive.",
                pid_label + FormatLabel("name", process.name),
                process.state == ProcessStatus::State::kRunning ? 1 : 0);
    for (const PoolStatus& pool : process.pools) {
      AddPoolMetrics(metrics, pool,
                     absl::StrCat(pid_label, FormatLabel("pool", std::to_string(pool.id)),
                                  FormatLabel("memory", GetMemoryName(pool)),
                                  FormatLabel("device", std::to_string(pool.device)),
                                  FormatLabel("device_uuid", pool.device_uuid)));
    }
  }
  return metrics.Format();
}

}  // namespace millpond::cli
