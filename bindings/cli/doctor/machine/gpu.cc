#include "bindings/cli/doctor/machine/gpu.h"

#include <algorithm>
#include <array>
#include <functional>
#include <stdexcept>

#include "allocator/driver/context.h"
#include "allocator/driver/nvml.h"
#include "allocator/platform/process.h"
#include "allocator/platform/shared_library.h"
#include "bindings/cli/doctor/machine/host.h"
#include "millpond/error.h"
#include "millpond/pool.h"
#include "millpond/size.h"

namespace millpond::doctor {
namespace {

constexpr std::size_t kTestAllocationBytes = 16 * kMiB;

// Calls an exported symbol, which works with drivers of any version.
template <typename... Arguments>
void CallDriver(const ProbeWriter& writer, const char* name, Arguments... arguments) {
  writer.BeginCall(name);
  std::string error_message;
  int (*function)(Arguments...) = nullptr;
  internal::SharedLibrary::Open(std::array{std::string("libcuda.so.1")}, error_message)
      .value()
      .Require(name, function);
  if (const int status = function(arguments...); status != CUDA_SUCCESS) {
    throw std::runtime_error(absl::StrCat(name, " returned error ", status));
  }
}

void ProbeProperties(int ordinal, const ProbeWriter& writer) {
  CUdevice device = 0;
  CallDriver(writer, "cuInit", 0U);
  CallDriver(writer, "cuDeviceGet", &device, ordinal);
  std::array<char, 256> text{};
  const int max_length = text.size() - 1;
  CallDriver(writer, "cuDeviceGetName", text.data(), max_length, device);
  writer.WriteRecord("name", text.data());
  const auto get_attribute = [&](CUdevice_attribute attribute) {
    int value = 0;
    CallDriver(writer, "cuDeviceGetAttribute", &value, attribute, device);
    return value;
  };
  writer.WriteRecord("capability",
                     10 * get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  writer.WriteRecord("watchdog", get_attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT));
  writer.WriteRecord("mode", get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE));
  std::size_t total_bytes = 0;
  CallDriver(writer, "cuDeviceTotalMem_v2", &total_bytes, device);
  writer.WriteRecord("total", total_bytes);
  CallDriver(writer, "cuDeviceGetPCIBusId", text.data(), max_length, device);
  std::array<char, 16> uuid{};
  try {
    CallDriver(writer, "cuDeviceGetUuid_v2", uuid.data(), device);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    // Drivers before CUDA 11.4 lack the function. Only a MIG instance needs the UUID.
  }

  writer.BeginCall("Listing processes with NVML");
  auto processes = internal::ListNvmlProcesses(text.data(), uuid);
  if (!processes) return;
  std::ranges::sort(*processes, std::greater(), &internal::GpuProcess::bytes);
  std::size_t other_process_bytes = 0;
  for (const auto& [pid, bytes] : *processes) {
    if (pid == internal::GetProcessId()) continue;
    other_process_bytes += bytes.value_or(0);
    writer.WriteRecord("process", absl::StrCat(DescribeProcess(pid), " uses ",
                                               bytes ? FormatSize(*bytes) : "an unknown amount"));
  }
  writer.WriteRecord("other process bytes", other_process_bytes);
}

void ProbeAllocation(int ordinal, const ProbeWriter& writer) try {
  writer.BeginCall("Creating a context");
  const internal::Context context(ordinal);
  const internal::ContextScope scope(context);
  writer.WriteRecord("free", internal::Context::ReadMemory().free);
  writer.BeginCall("The test allocation");
  Pool pool{Device(ordinal), Options{}};
  void* block = pool.Allocate(kTestAllocationBytes, Stream::Legacy());
  writer.WriteRecord("is virtual", pool.statistics().backing == Backing::kVirtualMemory ? 1 : 0);
  pool.Free(block, Stream::Legacy());
} catch (const Error& error) {
  writer.WriteRecord("code", static_cast<int>(error.code()));
  throw;
}

std::vector<std::string> ListOtherProcesses(const ProbeResult& properties) {
  std::vector<std::string> processes;
  for (auto [record, end] = properties.records.equal_range("process"); record != end; ++record)
    processes.push_back(record->second);
  return processes;
}

void AddGpuFacts(const ProbeResult& properties, const ProbeResult& allocation, const Gpu& gpu,
                 Report& report) {
  std::vector<Fact>& facts = report.facts;
  facts.push_back({absl::StrCat("GPU ", gpu.ordinal),
                   absl::StrCat(*properties.FindValue("name"), ", compute capability ",
                                FormatCapability(gpu.capability))});
  facts.push_back({"  Memory", absl::StrCat(FormatSize(*properties.FindNumber("total")), " total",
                                            allocation.FindValue("free")
                                                ? ", " + FormatSize(gpu.free_bytes) + " free"
                                                : "")});
  for (std::string& process : ListOtherProcesses(properties))
    facts.push_back({"  Other processes", std::move(process)});
  if (!properties.FindValue("process"))
    facts.push_back({"  Other processes", properties.FindValue("other process bytes")
                                              ? "none reported by NVML"
                                              : "unknown without NVML"});
  facts.push_back({"  Watchdog", properties.FindNumber("watchdog") == 0
                                     ? "off"
                                     : "on: kernels that run for several seconds are terminated"});
  if (const std::optional<std::int64_t> is_virtual = allocation.FindNumber("is virtual")) {
    facts.push_back({"  Virtual memory",
                     is_virtual == 1
                         ? "supported"
                         : "unsupported: Millpond uses cuMemAlloc segments and cannot defragment"});
  }
  facts.push_back({"  Test allocation",
                   gpu.is_usable ? FormatSize(kTestAllocationBytes) + " allocated and freed"
                   : allocation.failure.empty() ? "not tried"
                                                : "failed"});
}

void AddGpuFindings(const ProbeResult& properties, const ProbeResult& allocation, const Gpu& gpu,
                    Report& report) {
  const std::size_t total_bytes = *properties.FindNumber("total");
  const std::size_t other_process_bytes = properties.FindNumber("other process bytes").value_or(0);
  // Under WSL and in containers NVML may list no processes. Allow 1 GiB for the probe's own
  // context.
  const bool is_mostly_used =
      other_process_bytes > total_bytes / 2 ||
      (allocation.FindValue("free") && gpu.free_bytes + kGiB < total_bytes / 2);
  const bool is_out_of_memory =
      allocation.FindNumber("code") == static_cast<int>(ErrorCode::kOutOfMemory);
  std::vector<std::string> evidence = ListOtherProcesses(properties);
  if (is_mostly_used || is_out_of_memory) {
    evidence.insert(evidence.begin(),
                    absl::StrCat("GPU ", gpu.ordinal, " has ", FormatSize(gpu.free_bytes), " of ",
                                 FormatSize(total_bytes), " free"));
    if (is_out_of_memory)
      evidence.push_back(allocation.failure.substr(0, allocation.failure.find('\n')));
    report.findings.push_back({Cause::kOtherProcessesUseMemory, evidence});
  }
  if (allocation.failure.empty() || is_out_of_memory) return;
  const std::string failure = absl::StrCat("GPU ", gpu.ordinal, ": ", allocation.failure);
  if (properties.FindNumber("mode") != CU_COMPUTEMODE_DEFAULT) {
    evidence.insert(evidence.begin(), {failure, "Its compute mode is exclusive or prohibited"});
    report.findings.push_back({Cause::kBusyDevice, evidence});
    return;
  }
  for (const Cause cause : {Cause::kBrokenDriver, Cause::kHardware})
    report.findings.push_back({cause, {failure}, false});
}

}  // namespace

Gpu CheckGpu(int ordinal, bool is_driver_supported, Timeout timeout, Report& report) {
  const ProbeResult properties =
      RunInSubprocess(timeout, std::bind_front(ProbeProperties, ordinal));
  Gpu gpu{.ordinal = ordinal,
          .capability = static_cast<int>(properties.FindNumber("capability").value_or(0))};
  if (!properties.failure.empty()) {
    report.findings.push_back(
        {Cause::kBrokenDriver, {absl::StrCat("GPU ", ordinal, ": ", properties.failure)}});
  }
  if (!properties.FindValue("total")) return gpu;
  const ProbeResult allocation =
      is_driver_supported ? RunInSubprocess(timeout, std::bind_front(ProbeAllocation, ordinal))
                          : ProbeResult();
  gpu.is_usable = is_driver_supported && allocation.failure.empty();
  gpu.free_bytes = allocation.FindNumber("free").value_or(0);
  AddGpuFacts(properties, allocation, gpu, report);
  AddGpuFindings(properties, allocation, gpu, report);
  return gpu;
}

}  // namespace millpond::doctor
