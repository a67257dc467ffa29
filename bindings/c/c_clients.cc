// The C API for frameworks that share a pool.
#include <array>
#include <utility>

#include "bindings/c/conversions.h"

namespace millpond::internal {
namespace {

constexpr int kMaxHookedDeviceCount = 32;

// ONNX Runtime passes no context pointer, so each device has its own functions. It catches and
// reports an exception from the allocation function.
template <int kOrdinal>
constexpr millpond_onnxruntime_hooks kHooks = {
    [](std::size_t bytes) {
      static const Client client("onnxruntime");
      return Pool::Default(Device(kOrdinal)).Allocate(bytes, Stream::Legacy(), client);
    },
    [](void* pointer) {
      TranslateExceptions([&] { Pool::Default(Device(kOrdinal)).Free(pointer, Stream::Legacy()); });
    },
    [] { TranslateExceptions([] { Pool::Default(Device(kOrdinal)).EmptyCache(); }); }};

template <int... kOrdinals>
constexpr auto ListHooks(std::integer_sequence<int, kOrdinals...> /*ordinals*/) {
  return std::array{kHooks<kOrdinals>...};
}

}  // namespace
}  // namespace millpond::internal

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

millpond_status millpond_name_client(const char* name, unsigned* client) {
  return TranslateExceptions(
      [&] { RequireNonNull(client, "client") = Client(&RequireNonNull(name, "name")).number(); });
}

millpond_status millpond_allocate_for(millpond_pool* pool, size_t bytes, CUstream_st* stream,
                                      unsigned client, void** pointer) {
  return ReturnPointer(
      pointer, [&] { return ToPool(pool).Allocate(bytes, stream, Client::FromNumber(client)); });
}

millpond_status millpond_allocate_for_any_stream(millpond_pool* pool, size_t bytes, unsigned client,
                                                 void** pointer) {
  return ReturnPointer(pointer, [&] {
    return ToPool(pool).AllocateForAnyStream(bytes, Client::FromNumber(client));
  });
}

millpond_status millpond_free_after_device(millpond_pool* pool, void* pointer) {
  return TranslateExceptions([&] { ToPool(pool).FreeAfterDevice(pointer); });
}

millpond_status millpond_await_device(millpond_pool* pool) {
  bool has_waited = false;
  const millpond_status status =
      TranslateExceptions([&] { has_waited = ToPool(pool).AwaitDevice(); });
  if (status != MILLPOND_OK || has_waited) return status;
  return SetLastError(
      MILLPOND_CAPTURE_IN_PROGRESS,
      "millpond_await_device did not wait: synchronizing the device would invalidate a "
      "graph capture. Call it after the capture ends.");
}

millpond_status millpond_prepare_for_reset(millpond_pool* pool) {
  return TranslateExceptions([&] { ToPool(pool).PrepareForReset(); });
}

int millpond_want_plain_allocations(int is_enabled) {
  return WantPlainAllocations(is_enabled != 0) ? 1 : 0;
}

millpond_status millpond_visit_clients(millpond_pool* pool, millpond_client_visitor visitor,
                                       void* context) {
  return TranslateExceptions([&] {
    if (visitor == nullptr) ThrowNullArgument("visitor");
    VisitClients(ToPool(pool).clients(), visitor, context);
  });
}

millpond_status millpond_read_onnxruntime_hooks(int device, millpond_onnxruntime_hooks* hooks) {
  return TranslateExceptions([&] {
    static constexpr auto kHooksByDevice =
        ListHooks(std::make_integer_sequence<int, kMaxHookedDeviceCount>());
    const int ordinal = ToDevice(device).ordinal();
    if (ordinal < 0 || ordinal >= kMaxHookedDeviceCount) {
      throw Error(ErrorCode::kInvalidArgument, "The ONNX Runtime hooks require 0 <= device < 32.");
    }
    RequireNonNull(hooks, "hooks") = kHooksByDevice.at(ordinal);
  });
}
