// Conversions for the C API: exceptions to statuses, and opaque pointers to objects.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "millpond/c_api.h"
#include "millpond/libraries.h"
#include "millpond/pool.h"

namespace millpond::internal {

// Stores `message` for millpond_last_error, and returns `status`.
millpond_status SetLastError(millpond_status status, const char* message);

// Also retains `error`, which must be the current exception, for GetLastShortage.
millpond_status SetLastOutOfMemory(const OutOfMemory& error);

// Returns null unless the thread's latest failure was an OutOfMemory exception.
const Shortage* GetLastShortage();

template <typename Body>
millpond_status TranslateExceptions(const Body& body) {
  try {
    body();
    return MILLPOND_OK;
  } catch (const OutOfMemory& error) {
    return SetLastOutOfMemory(error);
  } catch (const Error& error) {
    return SetLastError(static_cast<millpond_status>(error.code()), error.what());
  } catch (const std::exception& error) {
    return SetLastError(MILLPOND_HOST_ERROR, error.what());
  }
}

[[noreturn]] inline void ThrowNullArgument(const char* name) {
  throw Error(ErrorCode::kInvalidArgument, std::string("The argument '") + name + "' is null.");
}

template <typename T>
T& RequireNonNull(T* argument, const char* name) {
  if (argument == nullptr) ThrowNullArgument(name);
  return *argument;
}

inline const char* NullToEmpty(const char* text) { return text != nullptr ? text : ""; }

// Copies at most `size` bytes and zeroes the rest, since the caller's struct may be from another
// release.
template <typename CStruct>
void CopyOut(const CStruct& c_struct, CStruct& destination, std::size_t size) {
  std::memset(&destination, 0, size);
  std::memcpy(&destination, &c_struct, std::min(size, sizeof c_struct));
}

inline void VisitClients(const std::vector<ClientUsage>& usages, millpond_client_visitor visitor,
                         void* context) {
  for (const ClientUsage& usage : usages) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the name is null-terminated.
    const millpond_client_usage c_struct{usage.client.name().data(), usage.live_bytes,
                                         usage.peak_live_bytes, usage.allocations};
    visitor(context, &c_struct);
  }
}

inline Libraries& ToLibraries(millpond_libraries* libraries) {
  return RequireNonNull(reinterpret_cast<Libraries*>(libraries), "libraries");
}

inline Pool& ToPool(millpond_pool* pool) {
  return RequireNonNull(reinterpret_cast<Pool*>(pool), "pool");
}

inline Device ToDevice(int device) {
  return device == MILLPOND_CURRENT_DEVICE ? Device::Current() : Device(device);
}

template <typename Allocate>
millpond_status ReturnPointer(void** pointer, const Allocate& allocate) {
  return TranslateExceptions([&] {
    RequireNonNull(pointer, "pointer") = nullptr;
    *pointer = allocate();
  });
}

template <typename Factory>
millpond_status ReturnRegistration(millpond_registration** registration, const Factory& factory) {
  return TranslateExceptions([&] {
    RequireNonNull(registration, "registration") = nullptr;
    *registration = reinterpret_cast<millpond_registration*>(new Registration(factory()));
  });
}

}  // namespace millpond::internal
