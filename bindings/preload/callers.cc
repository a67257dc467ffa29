#include "bindings/preload/callers.h"

#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "allocator/base/mutex.h"

namespace millpond::preload {
namespace {

constexpr std::array kForwardingLibraries = {"libcudart", "libmillpond"};
constexpr std::array kBypassedLibraries = {
    "libcublas",   "libcudnn",    "libcufft",  "libcupti",  "libcurand", "libcusolver",
    "libcusparse", "libcutensor", "libcufile", "libfabric", "libnccl",   "libnpp",
    "libnvjpeg",   "libnvshmem",  "libucm",    "libucp",    "libuct",    "libmpi"};
// RDMA registration can fail for a buffer that spans several cuMemCreate handles.
// torch_memory_saver frees device memory for another process, which memory cached by a pool would
// defeat.
constexpr std::array<std::string_view, 6> kPlainAllocationLibraries = {
    "libfabric", "libgdrapi", "libibverbs",
    "libnixl",   "libuct",    "torch_memory_saver_hook_mode_preload"};
// A package or file whose name contains one of these is attributed to that framework.
constexpr std::array kFrameworkNames = {"tensorflow", "jax",         "mxnet", "torch",
                                        "cupy",       "onnxruntime", "rmm"};

std::filesystem::path FindModulePath(std::uintptr_t address) {
  struct Search {
    std::uintptr_t address;
    const char* file = "";
  } search{address};
  dl_iterate_phdr(
      [](dl_phdr_info* module, std::size_t /*size*/, void* data) {
        auto& [target, file] = *static_cast<Search*>(data);
        for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
          if (segment.p_type != PT_LOAD ||
              target - module->dlpi_addr - segment.p_vaddr >= segment.p_memsz)
            continue;
          file = module->dlpi_name;
          return 1;
        }
        return 0;
      },
      &search);
  return *search.file != 0 ? search.file : program_invocation_short_name;
}

std::string DeriveClientName(const std::filesystem::path& file) {
  const auto packages = std::ranges::find_if(file, [](const auto& component) {
    return component == "site-packages" || component == "dist-packages";
  });
  std::string name = packages != file.end() ? *std::next(packages) : file.filename();
  if (name.starts_with("libc10")) return "torch";  // Installed outside site-packages.
  for (const char* client : kFrameworkNames) {
    if (name.find(client) != std::string::npos) return client;
  }
  return name.empty() ? "program" : name.substr(0, name.find(".so", 1));
}

// Returns nullopt if `address` is in one of kForwardingLibraries.
std::optional<Caller> ClassifyAddress(std::uintptr_t address) {
  struct AddressCache {
    internal::Mutex mutex;
    absl::flat_hash_map<std::uintptr_t, std::optional<Caller>> callers ABSL_GUARDED_BY(mutex);
  };
  static AddressCache& cache = *new AddressCache;
  {
    const internal::MutexLock lock(cache.mutex);
    if (const auto found = cache.callers.find(address); found != cache.callers.end())
      return found->second;
  }
  const std::filesystem::path file = FindModulePath(address).lexically_normal();
  const auto name_starts_with = [name = file.filename().string()](const char* prefix) {
    return name.starts_with(prefix);
  };
  std::optional<Caller> caller;
  if (std::ranges::any_of(kBypassedLibraries, name_starts_with)) {
    caller = Caller{.is_library = true};
  } else if (std::ranges::none_of(kForwardingLibraries, name_starts_with)) {
    caller = Caller{Client(DeriveClientName(file))};
  }
  const internal::MutexLock lock(cache.mutex);
  return cache.callers[address] = caller;
}

// The return addresses from an interposed call up to its caller, and where the stack holds them.
// All users of a shared CUDA runtime have the first in common, so it does not identify the caller.
class CallPath {
 public:
  CallPath() = default;
  CallPath(const void* return_address, const void* frame)
      : return_address_(return_address), caller_(ClassifyAddress(ToInteger(return_address))) {
    if (caller_) return;
    struct Walk {
      CallPath& path;
      const std::uintptr_t* frame;
    } walk{*this, static_cast<const std::uintptr_t*>(frame)};
    _Unwind_Backtrace(
        [](_Unwind_Context* context, void* data) {
          auto& [path, base] = *static_cast<Walk*>(data);
          const auto* stack_pointer = reinterpret_cast<std::uintptr_t*>(_Unwind_GetCFA(context));
          if (stack_pointer <= base) return _URC_NO_REASON;
          path.AddSlot(std::span(base, stack_pointer), _Unwind_GetIP(context));
          path.caller_ = ClassifyAddress(_Unwind_GetIP(context));
          return path.caller_ ? _URC_END_OF_STACK : _URC_NO_REASON;
        },
        &walk);
  }

  Caller caller() const { return caller_.value_or(Caller()); }
  bool is_cacheable() const { return is_complete_ && caller_; }

  // A slot is read only if all below it match, so it lies in a frame that exists.
  [[gnu::no_sanitize_address]] bool Matches(const void* return_address, const void* frame) const {
    if (return_address != return_address_) return false;
    const auto* stack = static_cast<const std::uintptr_t*>(frame);
    std::size_t matched = 0;
    while (matched < slot_count_ && stack[slots_[matched].index] == slots_[matched].address) {
      ++matched;
    }
    return matched == slot_count_;
  }

 private:
  struct Slot {
    std::size_t index = 0;
    std::uintptr_t address = 0;
  };

  static std::uintptr_t ToInteger(const void* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  // The ABI decides where a frame saves its return address, so this searches down from the top.
  [[gnu::no_sanitize_address]] void AddSlot(std::span<const std::uintptr_t> stack,
                                            std::uintptr_t address) {
    std::size_t end = stack.size();
    while (end > 0 && stack[end - 1] != address) --end;
    is_complete_ &= end > 0 && slot_count_ < slots_.size();
    if (is_complete_) slots_[slot_count_++] = {end - 1, address};
  }

  const void* return_address_ = nullptr;
  std::optional<Caller> caller_;
  bool is_complete_ = true;
  std::size_t slot_count_ = 0;
  std::array<Slot, 6> slots_{};
};

}  // namespace

Caller FindCaller(const void* return_address) {
  return CallPath(return_address, __builtin_frame_address(0)).caller();
}

bool IsPlainAllocationLibraryLoaded() {
  static std::atomic<bool> is_loaded = false;
  // The loader's count of loaded modules, at this thread's latest search.
  static thread_local constinit unsigned long long searched_count = 0;
  unsigned long long previous_count = searched_count;
  dl_iterate_phdr(
      [](dl_phdr_info* module, std::size_t /*size*/, void* previous) {
        searched_count = module->dlpi_adds;
        if (searched_count == *static_cast<unsigned long long*>(previous)) return 1;
        const std::string_view path = module->dlpi_name;
        for (const std::string_view prefix : kPlainAllocationLibraries) {
          if (path.substr(path.rfind('/') + 1).starts_with(prefix)) is_loaded = true;
        }
        return 0;
      },
      &previous_count);
  return is_loaded;
}

Caller FindCallerCached(const void* return_address, const void* frame) {
  struct PathCache {
    std::size_t insertion_count = 0;
    std::array<CallPath, 32> paths;
  };
  static thread_local constinit PathCache cache;
  for (const CallPath& path : cache.paths) {
    if (path.Matches(return_address, frame)) return path.caller();
  }
  const CallPath path(return_address, frame);
  if (path.is_cacheable()) cache.paths[cache.insertion_count++ % cache.paths.size()] = path;
  return path.caller();
}

}  // namespace millpond::preload
