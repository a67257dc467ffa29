#include "allocator/driver/cudnn_api.h"

#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "allocator/base/causes.h"
#include "allocator/driver/api.h"
#include "allocator/platform/process.h"
#include "allocator/platform/shared_library.h"

namespace millpond::internal {
namespace {

constexpr std::size_t kMinCudnnVersion = 90'000;
constexpr std::size_t kMaxCudnnVersion = 99'999;

// The major version's multiplier is 1,000 before cuDNN 9, and 10,000 since.
std::string FormatCudnnVersion(std::size_t version) {
  const std::size_t major = version < kMinCudnnVersion ? 1000 : 10'000;
  return absl::StrFormat("%d.%d.%d", version / major, version % major / 100, version % 100);
}

void RequireVersion(const CudnnApi& api) {
  if (api.version() >= kMinCudnnVersion && api.version() <= kMaxCudnnVersion) return;
  throw Error(ErrorCode::kNoLibrary,
              absl::StrFormat("%s is cuDNN %s, but Millpond needs cuDNN 9. Install it, or set "
                              "MILLPOND_CUDNN to its path. %s",
                              api.path, FormatCudnnVersion(api.version()),
                              FormatCauseTag(Cause::kCudnnVersion)));
}

SharedLibrary OpenCudnnLibrary() {
  const char* override_path = std::getenv("MILLPOND_CUDNN");
  std::string error;
  const std::vector<std::string> names = {override_path != nullptr ? override_path
                                                                   : "libcudnn.so.9"};
  if (auto library = SharedLibrary::Open(names, error)) return *library;
  // Loads another version only so that the error can report it.
  std::string ignored_error;
  const std::vector<std::string> other_versions = {"libcudnn.so", "libcudnn.so.8"};
  if (auto library = override_path == nullptr ? SharedLibrary::Open(other_versions, ignored_error)
                                              : std::nullopt)
    return *library;
  throw Error(
      ErrorCode::kNoLibrary,
      absl::StrFormat(
          "Millpond cannot load cuDNN (%s). Install cuDNN 9 for this driver's CUDA %s, "
          "then add its directory to LD_LIBRARY_PATH or set MILLPOND_CUDNN to its path. %s",
          error, FormatCudaVersion(GetDriverVersion()), FormatCauseTag(Cause::kMissingLibrary)));
}

CudnnApi LoadCudnn() {
  const SharedLibrary library = OpenCudnnLibrary();
  CudnnApi api{.path = library.path()};
  library.Require("cudnnGetVersion", api.version);
  RequireVersion(api);
  library.Require("cudnnGetCudartVersion", api.cuda_version);
  library.Require("cudnnCreate", api.create);
  library.Require("cudnnDestroy", api.destroy);
  library.Require("cudnnSetStream", api.set_stream);
  library.Require("cudnnGetLastErrorString", api.last_error);
  library.Require("cudnnBackendCreateDescriptor", api.create_descriptor);
  library.Require("cudnnBackendDestroyDescriptor", api.destroy_descriptor);
  library.Require("cudnnBackendSetAttribute", api.set_attribute);
  library.Require("cudnnBackendGetAttribute", api.get_attribute);
  library.Require("cudnnBackendFinalize", api.finalize);
  library.Require("cudnnBackendExecute", api.execute);
  library.Require("cudnnCreateTensorDescriptor", api.create_tensor);
  library.Require("cudnnCreateFilterDescriptor", api.create_filter);
  library.Require("cudnnCreateConvolutionDescriptor", api.create_convolution);
  library.Require("cudnnDestroyTensorDescriptor", api.destroy_tensor);
  library.Require("cudnnDestroyFilterDescriptor", api.destroy_filter);
  library.Require("cudnnDestroyConvolutionDescriptor", api.destroy_convolution);
  library.Require("cudnnSetTensorNdDescriptor", api.set_tensor);
  library.Require("cudnnSetFilterNdDescriptor", api.set_filter);
  library.Require("cudnnSetConvolutionNdDescriptor", api.set_convolution);
  library.Require("cudnnSetConvolutionGroupCount", api.set_groups);
  library.Require("cudnnSetConvolutionMathType", api.set_math_type);
  auto pass = api.legacy.begin();
  for (const char* name : {"Forward", "BackwardData", "BackwardFilter"}) {
    library.Require(absl::StrCat("cudnnGetConvolution", name, "Algorithm_v7").c_str(),
                    pass->get_algorithms);
    library.Require(absl::StrCat("cudnnGetConvolution", name, "WorkspaceSize").c_str(),
                    pass->workspace_size);
    library.Require(absl::StrCat("cudnnConvolution", name).c_str(), pass->run);
    ++pass;
  }
  return api;
}

}  // namespace

const CudnnApi& Cudnn() {
  static const CudnnApi& api = *new CudnnApi(LoadCudnn());
  return api;
}

std::string DescribeCudnn() {
  return absl::StrFormat("%s is cuDNN %s for CUDA %s, and the driver supports CUDA %s",
                         Cudnn().path, FormatCudnnVersion(Cudnn().version()),
                         FormatCudaVersion(Cudnn().cuda_version()),
                         FormatCudaVersion(GetDriverVersion()));
}

void RequireCompatibleCudnn() {
  RequireVersion(Cudnn());
  const int major = GetDriverVersion() / 1000;
  if (static_cast<int>(Cudnn().cuda_version() / 1000) <= major) return;
  throw Error(ErrorCode::kNoLibrary, absl::StrCat(DescribeCudnn(), ". Install cuDNN for CUDA ",
                                                  major, ", or a newer driver."));
}

bool CheckCudnnSupport(int status) {
  if (status / 1000 == cudnn::STATUS_NOT_SUPPORTED / 1000 &&
      status != cudnn::STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER &&
      status != cudnn::STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART) {
    return false;
  }
  CheckCudnn(status);
  return true;
}

CudnnDescriptor WrapDescriptor(void* descriptor, CudnnApi::Destroy destroy) {
  return {descriptor, [destroy](void* owned) {
            if (IsCudaUsable()) destroy(owned);
          }};
}

}  // namespace millpond::internal
