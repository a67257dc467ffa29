// The library that `millpond run` preloads into every process. It depends only on libc, so that it
// cannot conflict with a program's C++ runtime. It loads the interposer at the first driver call.
#include <dlfcn.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "bindings/preload/frameworks.h"
#include "bindings/preload/hooks.h"

namespace millpond::preload {
namespace {

using DlsymFunction = void* (*)(void*, const char*) noexcept;

// Sanitizers and other interposers call this before any constructor has run.
DlsymFunction GetRealDlsym() {
  static constinit DlsymFunction real_dlsym = nullptr;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"}) {
    if (__atomic_load_n(&real_dlsym, __ATOMIC_RELAXED) != nullptr) break;
    __atomic_store_n(&real_dlsym,
                     reinterpret_cast<DlsymFunction>(dlvsym(RTLD_NEXT, "dlsym", version)),
                     __ATOMIC_RELAXED);
  }
  return __atomic_load_n(&real_dlsym, __ATOMIC_RELAXED);
}

void* FindInDriver(const char* symbol, int extra_flags) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | extra_flags);
  return driver != nullptr ? GetRealDlsym()(driver, symbol) : nullptr;
}

const char* FindModulePath(const void* address) {
  Dl_info module{};
  return dladdr(address, &module) != 0 && module.dli_fname != nullptr ? module.dli_fname : "";
}

void* OpenInterposer() {
  const char* shim_path = FindModulePath(&kHookNames);
  const char* slash = std::strrchr(shim_path, '/');
  std::array<char, PATH_MAX> path{};
  std::snprintf(path.data(), path.size(), "%.*slibmillpond_interposer.so",
                static_cast<int>(slash != nullptr ? slash + 1 - shim_path : 0), shim_path);
  return dlopen(path.data(), RTLD_NOW | RTLD_LOCAL);
}

void* ResolveHook(Hook hook) {
  static constinit bool has_failed = false;
  if (!__atomic_load_n(&has_failed, __ATOMIC_RELAXED)) {
    if (void* interposer = OpenInterposer()) {
      void* interpose = GetRealDlsym()(interposer, "MillpondInterpose");
      return reinterpret_cast<decltype(&MillpondInterpose)>(interpose)(hook);
    }
    __atomic_store_n(&has_failed, true, __ATOMIC_RELAXED);
    std::fprintf(stderr, "millpond: this process runs without Millpond: %s.\n", dlerror());
  }
  return FindInDriver(kHookNames[hook].symbol, 0);
}

template <Hook kHook, void** kTarget, typename... Arguments>
CUresult ResolveAndCall(Arguments... arguments) {
  void* target = ResolveHook(kHook);
  if (target == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  __atomic_store_n(kTarget, target, __ATOMIC_RELEASE);
  return reinterpret_cast<CUresult (*)(Arguments...)>(target)(arguments...);
}

}  // namespace
}  // namespace millpond::preload

// A jump preserves the return address, from which the interposer identifies the caller.
#if defined(__x86_64__)
#define MILLPOND_JUMP(target) "endbr64\njmp *" target "(%rip)\n"
#elif defined(__aarch64__)
#define MILLPOND_JUMP(target) \
  "hint 34\nadrp x16, " target "\nldr x16, [x16, :lo12:" target "]\nbr x16\n"
#endif

#define MILLPOND_EXPORT_HOOK(name, suffix, version, handler)                                     \
  extern "C" {                                                                                   \
  extern void* target_##name##suffix;                                                            \
  extern const char entry_##name##suffix[] __attribute__((visibility("hidden")));                \
  [[gnu::used]] void* target_##name##suffix = reinterpret_cast<void*>(PFN_cu##name##_v##version{ \
      &millpond::preload::ResolveAndCall<millpond::preload::k##name##suffix,                     \
                                         &target_##name##suffix>});                              \
  }                                                                                              \
  asm(".pushsection .text\n.balign 16\n.globl cu" #name #suffix "\n.type cu" #name #suffix       \
      ", %function\ncu" #name #suffix ":\nentry_" #name #suffix                                  \
      ":\n" MILLPOND_JUMP("target_" #name #suffix) ".popsection");
MILLPOND_HOOKS(MILLPOND_EXPORT_HOOK)

namespace millpond::preload {
namespace {

#define MILLPOND_ENTRY(name, suffix, version, handler) entry_##name##suffix,
constexpr std::array<const void*, kHookCount> kEntries = {MILLPOND_HOOKS(MILLPOND_ENTRY)};

int FindHook(const char* symbol) {
  if (symbol[0] != 'c' || symbol[1] != 'u') return kHookCount;
  int hook = 0;
  while (hook < kHookCount && std::strcmp(symbol, kHookNames[hook].symbol) != 0) ++hook;
  return hook;
}

[[gnu::noinline]] void* LookUpHook(void* handle, int hook, const void* caller) {
  const char* symbol = kHookNames[hook].symbol;
  const char* file = FindModulePath(caller);
  const char* name = std::strrchr(file, '/') != nullptr ? std::strrchr(file, '/') + 1 : file;
  const bool should_bypass_hook =
      std::strstr(name, "libmillpond") == name || std::strstr(name, "libcuda.so") == name;
  // The interposer prints the summary, so load it even if the program calls only Millpond's API.
  if (std::strstr(name, "libmillpond.so") == name && std::getenv(kSummaryVariable) != nullptr)
    OpenInterposer();
  void* driver_symbol = FindInDriver(symbol, RTLD_NOLOAD);
  void* found = GetRealDlsym()(handle, symbol);
  // If the driver is not loaded, a program that probes for CUDA must not find this library's hook.
  if (found == kEntries[hook] && driver_symbol == nullptr) return GetRealDlsym()(RTLD_NEXT, symbol);
  if (found == nullptr || found != driver_symbol || should_bypass_hook) return found;
  return const_cast<void*>(kEntries[hook]);
}

}  // namespace
}  // namespace millpond::preload

// libc's dlsym must be reached by a tail call, since its search scope depends on its caller.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" __attribute__((visibility("default"))) void* dlsym(void* handle,
                                                              const char* symbol) noexcept {
  using namespace millpond::preload;  // NOLINT(google-build-using-namespace)
  const int hook = handle == RTLD_NEXT ? kHookCount : FindHook(symbol);
  if (hook != kHookCount) return LookUpHook(handle, hook, __builtin_return_address(0));
  return GetRealDlsym()(handle, symbol);
}
