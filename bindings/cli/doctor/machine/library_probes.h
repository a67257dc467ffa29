// Calls into the CUDA runtime, cuBLAS and cuDNN. Each runs in a subprocess.
#pragma once

#include <string>
#include <vector>

#include "bindings/cli/doctor/machine/library_finder.h"
#include "millpond/guard.h"

namespace millpond::doctor {

struct LibraryKind {
  const char* name;
  const char* stem;
  const char* create_handle;  // The symbol's name. Null if the library has no handles.
  StatusReader read_status;
};

inline constexpr LibraryKind kRuntime{"CUDA runtime", "libcudart"};
inline constexpr LibraryKind kCublas{"cuBLAS", "libcublas", "cublasCreate_v2", CublasStatus};
inline constexpr LibraryKind kCudnn{"cuDNN", "libcudnn", "cudnnCreate", CudnnStatus};

struct Library {
  // Such as "cuDNN 9.19.0 for CUDA 13.1, /usr/lib/libcudnn.so.9 (system)".
  std::string Describe() const;

  const LibraryKind* kind;
  LibraryFile copy;
  std::vector<int> version;  // The known components of major, minor and patch.
  int cuda_version = 0;      // The CUDA version of its build, as 1000 * major + 10 * minor.
  bool has_cuda_minor_version = false;
  std::string failure;  // Empty if it loads.
};

Library InspectLibrary(const LibraryKind& kind, const LibraryFile& copy, Timeout timeout);

// Creates a handle on GPU `ordinal`. After a crash or a timeout, the result's `status` describes
// it.
LibraryStatus ProbeHandleCreation(const Library& library, int ordinal, Timeout timeout);

}  // namespace millpond::doctor
