// Connects each hook to its handler and to the driver's function.
#include <algorithm>
#include <string>
#include <string_view>

#include "allocator/driver/api.h"
#include "allocator/platform/process.h"
#include "allocator/platform/shared_library.h"
#include "bindings/preload/handlers.h"
#include "bindings/preload/hooks.h"
#include "bindings/preload/messages.h"
#include "millpond/pool.h"

namespace millpond::preload {
namespace {

constexpr int kMinPerThreadStreamVersion = 7000;

constexpr bool IsPerThread(const HookName& name) {
  return std::string_view(name.symbol).find("_pt") != std::string_view::npos;
}

const std::array<void*, kHookCount>& GetDriverFunctions() {
  static const auto functions = [] {
    std::array<void*, kHookCount> found{};
    std::string error_message;
    if (const auto driver =
            internal::SharedLibrary::Open(std::array{std::string("libcuda.so.1")}, error_message)) {
      std::ranges::transform(kHookNames, found.begin(),
                             [&](const HookName& name) { return driver->Find<void>(name.symbol); });
    }
    return found;
  }();
  return functions;
}

// One name can have several signatures. Replace the result only if the driver returns the same
// function for the version that the hook implements.
CUresult GetProcAddress(Call& call, const char* name, void** function, auto... /*rest*/) {
  if (call.Forward() != CUDA_SUCCESS || *function == nullptr) return *call.result;
  const auto get_proc_address =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(GetDriverFunctions()[kGetProcAddress_v2]);
  // Newest first, since the driver may return one function for two versions.
  for (int hook = kHookCount; get_proc_address != nullptr && hook-- > 0;) {
    const HookName& hook_name = kHookNames.at(hook);
    if (std::string_view(name) != hook_name.base) continue;
    void* versioned_function = nullptr;
    CUdriverProcAddressQueryResult status{};
    if (IsPerThread(hook_name)) {
      get_proc_address(name, &versioned_function,
                       std::max(hook_name.version, kMinPerThreadStreamVersion),
                       CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, &status);
    } else {
      get_proc_address(name, &versioned_function, hook_name.version,
                       CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);
    }
    if (void* replacement = MillpondInterpose(hook);
        replacement != nullptr && versioned_function == *function) {
      *function = replacement;
      break;
    }
  }
  return CUDA_SUCCESS;
}

template <Hook kHook, typename Handler, typename... Arguments>
CUresult DispatchCall(Arguments... arguments) {
  const auto driver_function = [&] {
    return reinterpret_cast<CUresult (*)(Arguments...)>(GetDriverFunctions()[kHook])(arguments...);
  };
  if (internal::process_state == internal::ProcessState::kForkedChild) return driver_function();
  constexpr bool kIsPerThread = IsPerThread(kHookNames[kHook]);
  Call call{kHookNames[kHook].base, kIsPerThread, __builtin_return_address(0), driver_function};
  CUresult result = CUDA_SUCCESS;
  try {
    result = Handler()(call, arguments...);
  } catch (const std::exception&) {
    result = call.result ? *call.result : driver_function();
  }
  if (result != CUDA_SUCCESS) [[unlikely]] {
    PrintStickyErrorOnce(result, call.name);
  }
  return result;
}

#define MILLPOND_HANDLER(name, suffix, version, handler)       \
  struct Handler##name##suffix {                               \
    CUresult operator()(Call& call, auto... arguments) const { \
      return handler(call, arguments...);                      \
    }                                                          \
  };
MILLPOND_HOOKS(MILLPOND_HANDLER)

}  // namespace
}  // namespace millpond::preload

void* MillpondInterpose(int hook) {
  using namespace millpond::preload;  // NOLINT(google-build-using-namespace)
#define MILLPOND_FUNCTION(name, suffix, version, handler) \
  reinterpret_cast<void*>(                                \
      PFN_cu##name##_v##version{&DispatchCall<k##name##suffix, Handler##name##suffix>}),
  static const std::array<void*, kHookCount> hooks = {MILLPOND_HOOKS(MILLPOND_FUNCTION)};
  // Every call that begins a capture has a hook.
  millpond::DeclareAllCapturesAnnounced();
  return GetDriverFunctions().at(hook) != nullptr ? hooks.at(hook) : nullptr;
}
