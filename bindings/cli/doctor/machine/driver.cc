#include "bindings/cli/doctor/machine/driver.h"

#include <cuda.h>

#include <array>
#include <cstdlib>
#include <stdexcept>

#include "absl/strings/match.h"
#include "allocator/driver/nvml.h"
#include "allocator/platform/shared_library.h"
#include "bindings/cli/doctor/machine/gpu.h"
#include "bindings/cli/doctor/machine/host.h"

namespace millpond::doctor {
namespace {

constexpr int kMinCudaVersion = 12'000;

// Uses exported symbols, because Millpond's loader rejects drivers older than CUDA 12.
void ProbeDriver(const ProbeWriter& writer) {
  writer.BeginCall("Loading libcuda.so.1");
  std::string error_message;
  const auto library =
      internal::SharedLibrary::Open(std::array{std::string("libcuda.so.1")}, error_message);
  if (!library) throw std::runtime_error(error_message);
  writer.WriteRecord("path", library->path());
  int (*get_version)(int*) = nullptr;
  int (*initialize)(unsigned) = nullptr;
  int (*get_device_count)(int*) = nullptr;
  library->Require("cuDriverGetVersion", get_version);
  library->Require("cuInit", initialize);
  library->Require("cuDeviceGetCount", get_device_count);

  writer.BeginCall("cuDriverGetVersion");
  if (int version = 0; get_version(&version) == CUDA_SUCCESS)
    writer.WriteRecord("version", version);
  writer.BeginCall("cuInit");
  int gpu_count = 0;
  int status = initialize(0);
  if (status == CUDA_SUCCESS) status = get_device_count(&gpu_count);
  writer.WriteRecord("status", status);
  writer.WriteRecord("gpus", gpu_count);
  const auto get_error_name = library->Find<int(int, const char**)>("cuGetErrorName");
  if (const char* name = nullptr; get_error_name != nullptr &&
                                  get_error_name(status, &name) == CUDA_SUCCESS &&
                                  name != nullptr) {
    writer.WriteRecord("status name", name);
  }
}

Finding DiagnoseInitFailure(const ProbeResult& result) {
  const std::optional<std::string> path = result.FindValue("path");
  const std::optional<std::int64_t> status = result.FindNumber("status");
  Finding finding{Cause::kBrokenDriver};
  if (!status) {
    if (!path && absl::StartsWith(result.failure, "libcuda.so.1: cannot open"))
      finding.cause = Cause::kNoDriver;
    finding.evidence.push_back(result.failure);
  } else if (status == CUDA_SUCCESS) {
    finding = {Cause::kNoDevice, {"cuDeviceGetCount returned 0 devices"}};
  } else {
    finding = {
        internal::GetInitErrorCause(static_cast<int>(*status)),
        {absl::StrCat("cuInit returned ", result.FindValue("status name").value_or("an error"),
                      " (", *status, ")")}};
  }
  if (status == CUDA_ERROR_STUB_LIBRARY) {
    finding.evidence.push_back(*path + " is the toolkit's stub, which is only for linking");
  } else if (path) {
    finding.evidence.push_back("The driver library is " + *path);
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible != nullptr && finding.cause == Cause::kNoDevice) {
    finding.evidence.push_back(absl::StrCat("CUDA_VISIBLE_DEVICES is \"", visible, "\""));
  }
  for (std::string& line : DescribeDriverEnvironment()) finding.evidence.push_back(std::move(line));
  return finding;
}

std::string ReadDriverRelease(Timeout timeout) {
  const ProbeResult result = RunInSubprocess(timeout, [](const ProbeWriter& writer) {
    if (const auto release = internal::ReadNvmlDriverVersion())
      writer.WriteRecord("release", *release);
  });
  return result.FindValue("release").value_or("an unknown release");
}

}  // namespace

std::string FormatCapability(int capability) {
  return absl::StrCat(capability / 10, ".", capability % 10);
}

Driver CheckDriver(Timeout timeout, Report& report) {
  const ProbeResult result = RunInSubprocess(timeout, ProbeDriver);
  Driver driver{.cuda_version = static_cast<int>(result.FindNumber("version").value_or(0))};
  const std::string path = result.FindValue("path").value_or("none");
  const std::string description =
      driver.cuda_version == 0 ? path
                               : absl::StrCat(ReadDriverRelease(timeout), ", for CUDA up to ",
                                              FormatCudaVersion(driver.cuda_version), ", ", path);
  report.facts.push_back({"Driver", description});
  const std::int64_t gpu_count = result.FindNumber("gpus").value_or(0);
  if (gpu_count == 0) report.findings.push_back(DiagnoseInitFailure(result));
  const bool is_driver_supported = driver.cuda_version >= kMinCudaVersion;
  if (gpu_count > 0 && !is_driver_supported) {
    report.findings.push_back(
        {Cause::kOldDriver,
         {"The driver is " + description, "Millpond requires a driver for CUDA 12.0 or later"}});
  }
  for (int ordinal = 0; ordinal < gpu_count; ++ordinal) {
    driver.gpus.push_back(CheckGpu(ordinal, is_driver_supported, timeout, report));
  }
  return driver;
}

}  // namespace millpond::doctor
