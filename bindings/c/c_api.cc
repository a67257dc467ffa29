#include "millpond/c_api.h"

#include <array>
#include <cstdio>
#include <exception>
#include <memory>
#include <set>

#include "allocator/base/mutex.h"
#include "bindings/c/conversions.h"

namespace millpond::internal {
namespace {

static_assert(MILLPOND_OUT_OF_MEMORY == static_cast<int>(ErrorCode::kOutOfMemory));
static_assert(MILLPOND_LIBRARY_ERROR == static_cast<int>(ErrorCode::kLibrary));

// Trivially destructible, so that destructors of static objects can still report errors at exit.
thread_local std::array<char, 2048> last_error{};
thread_local const Shortage* last_shortage = nullptr;
thread_local bool is_shortage_owner_destroyed = false;

// Owns the exception that `last_shortage` points into.
struct ShortageOwner {
  ~ShortageOwner() {
    last_shortage = nullptr;
    is_shortage_owner_destroyed = true;
  }

  std::exception_ptr exception;
};

// The pools that millpond_destroy_pool accepts.
class CreatedPools {
 public:
  static CreatedPools& Get() {
    static CreatedPools& instance = *new CreatedPools;
    return instance;
  }

  void Insert(millpond_pool* pool) {
    const MutexLock lock(mutex_);
    pools_.insert(pool);
  }
  // Returns whether `pool` was present.
  bool Erase(millpond_pool* pool) {
    const MutexLock lock(mutex_);
    return pools_.erase(pool) > 0;
  }

 private:
  Mutex mutex_;
  std::set<millpond_pool*> pools_ ABSL_GUARDED_BY(mutex_);
};

millpond_status CreatePool(int device, Memory memory, const char* options, millpond_pool** pool) {
  return TranslateExceptions([&] {
    RequireNonNull(pool, "pool") = nullptr;
    const Options base = memory == Memory::kDevice ? Options::FromEnvironment() : Options();
    auto created =
        std::make_unique<Pool>(ToDevice(device), memory, base.With(NullToEmpty(options)));
    CreatedPools::Get().Insert(reinterpret_cast<millpond_pool*>(created.get()));
    *pool = reinterpret_cast<millpond_pool*>(created.release());
  });
}

void StoreReleasedBytes(std::size_t bytes, std::size_t* released) {
  if (released != nullptr) *released = bytes;
}

}  // namespace

millpond_status SetLastError(millpond_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  last_shortage = nullptr;
  return status;
}

millpond_status SetLastOutOfMemory(const OutOfMemory& error) {
  SetLastError(MILLPOND_OUT_OF_MEMORY, error.what());
  if (!is_shortage_owner_destroyed) {
    thread_local ShortageOwner owner;
    owner.exception = std::current_exception();
    last_shortage = &error.shortage();
  }
  return MILLPOND_OUT_OF_MEMORY;
}

const Shortage* GetLastShortage() { return last_shortage; }

}  // namespace millpond::internal

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

const char* millpond_last_error() { return last_error.data(); }

const char* millpond_version() { return MILLPOND_VERSION; }

millpond_status millpond_default_pool(int device, millpond_pool** pool) {
  return TranslateExceptions([&] {
    RequireNonNull(pool, "pool") = nullptr;
    *pool = reinterpret_cast<millpond_pool*>(&Pool::Default(ToDevice(device)));
  });
}

millpond_status millpond_create_pool(int device, const char* options, millpond_pool** pool) {
  return CreatePool(device, Memory::kDevice, options, pool);
}

millpond_status millpond_create_pinned_pool(int device, const char* options, millpond_pool** pool) {
  return CreatePool(device, Memory::kPinnedHost, options, pool);
}

millpond_status millpond_destroy_pool(millpond_pool* pool) {
  return TranslateExceptions([&] {
    if (pool == nullptr) return;
    if (!CreatedPools::Get().Erase(pool)) {
      throw Error(ErrorCode::kInvalidArgument,
                  "The argument 'pool' is already destroyed, or did not come from "
                  "millpond_create_pool or millpond_create_pinned_pool.");
    }
    delete &ToPool(pool);
  });
}

millpond_status millpond_set_options(millpond_pool* pool, const char* options) {
  return TranslateExceptions([&] { ToPool(pool).UpdateOptions(NullToEmpty(options)); });
}

millpond_status millpond_update_default_options(const char* options) {
  return TranslateExceptions([&] { Pool::UpdateDefaultOptions(NullToEmpty(options)); });
}

millpond_status millpond_allow_unrecorded_uses_by_default(millpond_pool* pool) {
  return TranslateExceptions([&] { ToPool(pool).AllowUnrecordedUsesByDefault(); });
}

millpond_status millpond_check_options(const char* options) {
  return TranslateExceptions([&] { Options::FromEnvironment().With(NullToEmpty(options)); });
}

millpond_status millpond_allocate(millpond_pool* pool, size_t bytes, CUstream_st* stream,
                                  void** pointer) {
  return ReturnPointer(pointer, [&] { return ToPool(pool).Allocate(bytes, stream); });
}

millpond_status millpond_try_allocate(millpond_pool* pool, size_t bytes, CUstream_st* stream,
                                      void** pointer) {
  return ReturnPointer(pointer, [&] { return ToPool(pool).TryAllocate(bytes, stream); });
}

millpond_status millpond_allocate_at(millpond_pool* pool, void* pointer, size_t bytes,
                                     CUstream_st* stream) {
  return TranslateExceptions([&] { ToPool(pool).AllocateAt(pointer, bytes, stream); });
}

millpond_status millpond_bind(millpond_pool* pool, void* pointer, CUstream_st* stream) {
  return TranslateExceptions([&] { ToPool(pool).Bind(pointer, stream); });
}

millpond_status millpond_free_bound(millpond_pool* pool, void* pointer) {
  return TranslateExceptions([&] { ToPool(pool).Free(pointer); });
}

millpond_status millpond_free(millpond_pool* pool, void* pointer, CUstream_st* stream) {
  return TranslateExceptions([&] { ToPool(pool).Free(pointer, stream); });
}

millpond_status millpond_record_use(millpond_pool* pool, void* pointer, CUstream_st* stream) {
  return TranslateExceptions([&] { ToPool(pool).RecordUse(pointer, stream); });
}

millpond_status millpond_trim(millpond_pool* pool, size_t keep_bytes, size_t* released) {
  return TranslateExceptions([&] { StoreReleasedBytes(ToPool(pool).Trim(keep_bytes), released); });
}

millpond_status millpond_empty_cache(millpond_pool* pool, size_t* released) {
  return TranslateExceptions([&] { StoreReleasedBytes(ToPool(pool).EmptyCache(), released); });
}

millpond_status millpond_make_room(millpond_pool* pool, size_t bytes) {
  return TranslateExceptions([&] { ToPool(pool).MakeRoom(bytes); });
}

millpond_status millpond_attach(millpond_pool* pool, CUstream_st* stream,
                                millpond_registration** registration) {
  return ReturnRegistration(registration, [&] { return ToPool(pool).Attach(stream); });
}

millpond_status millpond_announce_capture(millpond_pool* pool, CUstream_st* stream,
                                          const millpond_graph_pool* shared,
                                          millpond_registration** registration) {
  return ReturnRegistration(registration, [&] {
    if (shared == nullptr) return ToPool(pool).AnnounceCapture(stream);
    return ToPool(pool).AnnounceCapture(stream, *reinterpret_cast<const GraphPool*>(shared));
  });
}

millpond_status millpond_on_pressure(millpond_pool* pool, millpond_pressure_callback callback,
                                     void* context, millpond_registration** registration) {
  return ReturnRegistration(registration, [&] {
    RequireNonNull(callback, "callback");
    return ToPool(pool).OnPressure([=](std::size_t bytes) { callback(context, bytes); });
  });
}

millpond_status millpond_on_any_pressure(millpond_pressure_callback callback, void* context,
                                         millpond_registration** registration) {
  return ReturnRegistration(registration, [&] {
    RequireNonNull(callback, "callback");
    return OnPressure([=](std::size_t bytes) { callback(context, bytes); });
  });
}

void millpond_unregister(millpond_registration* registration) {
  delete reinterpret_cast<Registration*>(registration);
}
