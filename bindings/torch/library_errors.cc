#include "library_errors.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "common.h"
#include "import_table.h"
#include "python_api.h"

namespace millpond::torch {
namespace {

struct StatusPattern {
  const char* text;  // As it appears in PyTorch's message.
  const char* library_name;
  millpond_library library;
  int status;
};

// The statuses that a lack of memory can produce. millpond_guard decides whether it did.
constexpr std::array<StatusPattern, 12> kStatusPatterns = {{
    {"CUBLAS_STATUS_NOT_INITIALIZED", "cuBLAS", MILLPOND_CUBLAS, 1},
    {"CUBLAS_STATUS_ALLOC_FAILED", "cuBLAS", MILLPOND_CUBLAS, 3},
    {"CUBLAS_STATUS_EXECUTION_FAILED", "cuBLAS", MILLPOND_CUBLAS, 13},
    {"CUBLAS_STATUS_INTERNAL_ERROR", "cuBLAS", MILLPOND_CUBLAS, 14},
    {"CUDNN_STATUS_NOT_INITIALIZED", "cuDNN", MILLPOND_CUDNN, 1001},
    {"CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "cuDNN", MILLPOND_CUDNN, 4003},
    {"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "cuDNN", MILLPOND_CUDNN, 4004},
    {"CUDNN_STATUS_INTERNAL_ERROR", "cuDNN", MILLPOND_CUDNN, 4000},
    {"CUDNN_STATUS_EXECUTION_FAILED", "cuDNN", MILLPOND_CUDNN, 5000},
    // PyTorch discards the status of each convolution plan that it tries.
    {"was unable to find an engine", "cuDNN", MILLPOND_CUDNN, 5000},
    {"CUFFT_ALLOC_FAILED", "cuFFT", MILLPOND_CUFFT, 2},
    {"CUFFT_INTERNAL_ERROR", "cuFFT", MILLPOND_CUFFT, 5},
}};

void* python_out_of_memory_type = nullptr;
PoolLister list_initialized_pools = nullptr;

// The failed operator's device guard has been unwound, so the current device may be a different
// one. Returns null if PyTorch has used no device.
millpond_pool* FindPoolWithLeastFreeMemory() {
  const auto get_free_bytes = [](millpond_pool* pool) {
    std::size_t obtainable_bytes = 0;
    millpond_statistics statistics{};
    millpond_read_obtainable_bytes(pool, &obtainable_bytes);
    millpond_read_statistics(pool, &statistics, sizeof statistics);
    return obtainable_bytes - std::min(obtainable_bytes, statistics.cached_bytes);
  };
  const std::vector<millpond_pool*> pools = list_initialized_pools();
  return pools.empty() ? nullptr : std::ranges::min(pools, {}, get_free_bytes);
}

// Runs `call` under millpond_guard. Returns the explanation if it finally fails for lack of memory.
template <typename Call>
std::optional<std::string> GuardCall(millpond_pool* pool, millpond_library library,
                                     const char* name, bool may_repeat, Call call) {
  millpond_libraries* libraries = nullptr;
  if (millpond_create_libraries(pool, &libraries) != MILLPOND_OK) return std::nullopt;
  const millpond_status status = millpond_guard(
      libraries, library, name, may_repeat ? 1 : 0,
      [](void* context) { return (*static_cast<Call*>(context))(); }, &call);
  millpond_destroy_libraries(libraries);
  if (status != MILLPOND_OUT_OF_MEMORY) return std::nullopt;
  return millpond_last_error();
}

void SetPythonError(void* type, const char* message) {
  const auto* pattern = std::ranges::find_if(kStatusPatterns, [&](const StatusPattern& candidate) {
    return std::string_view(message).find(candidate.text) != std::string_view::npos;
  });
  if (type != PyExc_RuntimeError || pattern == kStatusPatterns.end()) {
    return PyErr_SetString(type, message);
  }
  millpond_pool* pool = FindPoolWithLeastFreeMemory();
  const std::optional<std::string> explanation =
      GuardCall(pool, pattern->library, pattern->library_name, /*may_repeat=*/false,
                [&] { return pattern->status; });
  if (!explanation) return PyErr_SetString(type, message);
  // As after any other OutOfMemoryError, the cache must not make the program's retry fail.
  void* thread_state = PyEval_SaveThread();
  millpond_empty_cache(pool, nullptr);
  PyEval_RestoreThread(thread_state);
  // Libraries that reduce the batch size match this prefix.
  PyErr_SetString(python_out_of_memory_type,
                  c10::str("CUDA out of memory. ", message, "\n", *explanation).c_str());
}

struct HandleFactory {
  const char* symbol;
  int (*create)(void** handle) = nullptr;
};
std::array<HandleFactory, 3> handle_factories = {
    {{"cublasCreate_v2"}, {"cublasLtCreate"}, {"cudnnCreate"}}};

template <millpond_library kLibrary>
int CreateHandleWithRetry(void** handle) {
  const HandleFactory& factory = handle_factories[kLibrary];
  int status = factory.create(handle);
  millpond_pool* pool = nullptr;
  if (status != 0 && millpond_default_pool(MILLPOND_CURRENT_DEVICE, &pool) == MILLPOND_OK) {
    GuardCall(pool, kLibrary, factory.symbol, /*may_repeat=*/true,
              [&] { return status = factory.create(handle); });
  }
  return status;
}

template <millpond_library kLibrary>
void RedirectHandleFactory(void* torch_cuda) {
  HandleFactory& factory = handle_factories[kLibrary];
  // In the loader's order: the global scope, then the library's dependencies.
  void* create = dlsym(RTLD_DEFAULT, factory.symbol);
  if (create == nullptr) create = dlsym(torch_cuda, factory.symbol);
  if (create == nullptr) return;
  factory.create = reinterpret_cast<int (*)(void**)>(create);
  RedirectImport("libtorch_cuda.so", factory.symbol,
                 reinterpret_cast<void*>(&CreateHandleWithRetry<kLibrary>));
}

}  // namespace

void InstallLibraryErrorHooks(void* out_of_memory_type, PoolLister list_pools) {
  list_initialized_pools = list_pools;
  python_out_of_memory_type = out_of_memory_type;
  // The type changes only as the error enters Python, so PyTorch's own fallbacks work as before.
  if (out_of_memory_type != nullptr) {
    RedirectImport("libtorch_python.so", "PyErr_SetString",
                   reinterpret_cast<void*>(&SetPythonError));
  }
  if (void* torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) {
    RedirectHandleFactory<MILLPOND_CUBLAS>(torch_cuda);
    RedirectHandleFactory<MILLPOND_CUBLAS_LT>(torch_cuda);
    RedirectHandleFactory<MILLPOND_CUDNN>(torch_cuda);
  }
}

}  // namespace millpond::torch
