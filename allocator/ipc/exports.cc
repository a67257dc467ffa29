#include "allocator/ipc/exports.h"

#include <bit>

#include "allocator/base/errors.h"
#include "allocator/platform/process.h"

namespace millpond::internal {

void RequireDeviceMemory(PoolMemory& pool) {
  RequireUsableCuda();
  if (pool.device().is_host())
    ThrowInvalidArgument("Only device memory can be exported and imported.");
}

Packet ExportPage(PoolMemory& pool, const PageRequest& request) {
  const DriverScope scope(pool.device().context());
  Packet packet;
  const auto export_page = [&](const PoolMemory::ExportedPage& exported) {
    const Page& page = exported.page;
    if (page.is_segment) {
      CUipcMemHandle handle{};
      Check(Cuda().IpcGetMemHandle(&handle, page.address), "cuIpcGetMemHandle");
      packet.bytes = SerializeMessage(SegmentResponse{
          std::bit_cast<decltype(SegmentResponse::ipc_handle)>(handle), exported.offset_in_page});
      return;
    }
    PageResponse response;
    response.block_bytes = exported.block_bytes;
    response.page_bytes = page.size;
    response.offset_in_page = exported.offset_in_page;
    response.page_serial = page.serial;
    packet.bytes = SerializeMessage(response);
    const bool fits_in_page = exported.offset_in_page + exported.block_bytes <= page.size;
    if (fits_in_page && page.serial == request.mapped_page_serial) return;
    int descriptor = -1;
    Check(Cuda().MemExportToShareableHandle(&descriptor, page.handle,
                                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
          "cuMemExportToShareableHandle");
    packet.descriptor = FileDescriptor(descriptor);
  };
  pool.VisitExportedPage(request.block.address, request.block.serial, request.offset, export_page);
  return packet;
}

std::string ExportBlock(PoolEndpoint& endpoint, void* pointer) {
  RequireDeviceMemory(endpoint.memory());
  endpoint.Open();
  ExportTicket ticket{.server_id = GetOwnServerId(),
                      .block = {endpoint.id(), reinterpret_cast<Address>(pointer)}};
  ticket.block.serial = endpoint.cache().AssignExportSerial(pointer);
  return FormatTicket(ticket);
}

}  // namespace millpond::internal
