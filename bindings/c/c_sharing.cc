// The C API for memory that peers, other processes and graphs share.
#include "bindings/c/conversions.h"
#include "millpond/private_pool.h"

using namespace millpond;            // NOLINT(google-build-using-namespace)
using namespace millpond::internal;  // NOLINT(google-build-using-namespace)

namespace {

PrivatePool& ToPrivatePool(millpond_private_pool* private_pool) {
  return RequireNonNull(reinterpret_cast<PrivatePool*>(private_pool), "private_pool");
}

template <auto kImport>
millpond_status ReturnImport(millpond_pool* pool, const char* ticket, void** pointer,
                             millpond_registration** mapping) {
  return ReturnRegistration(mapping, [&] {
    RequireNonNull(pointer, "pointer") = nullptr;
    const std::shared_ptr<void> imported =
        (ToPool(pool).*kImport)(&RequireNonNull(ticket, "ticket"));
    *pointer = imported.get();
    return Registration([imported] {});
  });
}

}  // namespace

millpond_status millpond_allocate_shareable(millpond_pool* pool, size_t bytes, CUstream_st* stream,
                                            millpond_sharing sharing, void** pointer) {
  const Sharing sharing_mode =
      sharing == MILLPOND_SHARING_IPC ? Sharing::kIpc : Sharing::kDescriptor;
  return ReturnPointer(pointer,
                       [&] { return ToPool(pool).AllocateShareable(bytes, stream, sharing_mode); });
}

millpond_status millpond_enable_peer_access(millpond_pool* pool, int peer) {
  return TranslateExceptions([&] { ToPool(pool).EnablePeerAccess(ToDevice(peer)); });
}

millpond_status millpond_create_graph_pool(millpond_graph_pool** shared) {
  return TranslateExceptions([&] {
    RequireNonNull(shared, "shared") = nullptr;
    *shared = reinterpret_cast<millpond_graph_pool*>(new GraphPool);
  });
}

void millpond_destroy_graph_pool(millpond_graph_pool* shared) {
  delete reinterpret_cast<GraphPool*>(shared);
}

millpond_status millpond_export(millpond_pool* pool, void* pointer,
                                char ticket[MILLPOND_TICKET_SIZE]) {
  return TranslateExceptions([&] {
    RequireNonNull(ticket, "ticket");
    ticket[ToPool(pool).Export(pointer).copy(ticket, MILLPOND_TICKET_SIZE - 1)] = 0;
  });
}

millpond_status millpond_import(millpond_pool* pool, const char* ticket, void** pointer,
                                millpond_registration** mapping) {
  return ReturnImport<&Pool::Import>(pool, ticket, pointer, mapping);
}

millpond_status millpond_import_unsynchronized(millpond_pool* pool, const char* ticket,
                                               void** pointer, millpond_registration** mapping) {
  return ReturnImport<&Pool::ImportUnsynchronized>(pool, ticket, pointer, mapping);
}

millpond_status millpond_create_private_pool(millpond_pool* pool,
                                             millpond_private_pool** private_pool, uint64_t* id) {
  return TranslateExceptions([&] {
    RequireNonNull(private_pool, "private_pool") = nullptr;
    *private_pool = reinterpret_cast<millpond_private_pool*>(new PrivatePool(ToPool(pool)));
    if (id != nullptr) *id = ToPrivatePool(*private_pool).id();
  });
}

void millpond_destroy_private_pool(millpond_private_pool* private_pool) {
  delete reinterpret_cast<PrivatePool*>(private_pool);
}

millpond_status millpond_private_allocate(millpond_private_pool* private_pool, size_t bytes,
                                          CUstream_st* stream, void** pointer) {
  return ReturnPointer(pointer,
                       [&] { return ToPrivatePool(private_pool).Allocate(bytes, stream); });
}

millpond_status millpond_private_allocate_at(millpond_private_pool* private_pool, void* pointer,
                                             size_t bytes, CUstream_st* stream) {
  return TranslateExceptions(
      [&] { ToPrivatePool(private_pool).AllocateAt(pointer, bytes, stream); });
}

millpond_status millpond_private_cached_bytes(millpond_private_pool* private_pool, size_t* bytes) {
  return TranslateExceptions(
      [&] { RequireNonNull(bytes, "bytes") = ToPrivatePool(private_pool).cached_bytes(); });
}
