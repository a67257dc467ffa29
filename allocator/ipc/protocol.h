// The messages of the control socket. Each request gets its response, or an ErrorResponse.
//
// A message is one packet: kProtocolVersion, the index of its type in IpcMessage, then its fields.
// An integer is 8 bytes, little-endian. An array is its bytes. A string is its size, then its
// bytes. A vector or an optional is its element count, then its elements. To add a request, append
// it and its response to IpcMessage, and handle it in control_server.cc or
// pool/control_requests.cc. Raise kProtocolVersion only to change an existing message.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "millpond/control.h"

namespace millpond::internal {

inline constexpr std::uint64_t kProtocolVersion = 2;

using DeviceUuid = std::array<char, 16>;

struct ErrorResponse {
  std::string message;
  auto TieFields() { return std::tie(message); }
};

// Identifies one export of an allocated block within the exporting process.
struct ExportId {
  std::uint64_t pool_id = 0;
  std::uint64_t address = 0;
  std::uint64_t serial = 0;
  bool operator==(const ExportId&) const = default;
};

// Asks for the page that holds the byte at `offset` in an exported block.
struct PageRequest {
  ExportId block;
  std::uint64_t offset = 0;
  std::uint64_t mapped_page_serial = 0;  // A page that the importer has mapped already, or 0.
  auto TieFields() {
    return std::tie(block.pool_id, block.address, block.serial, offset, mapped_page_serial);
  }
};

// The packet carries the page's file descriptor, unless the block lies within the request's
// `mapped_page_serial`.
struct PageResponse {
  std::uint64_t block_bytes = 0;
  std::uint64_t page_bytes = 0;
  std::uint64_t offset_in_page = 0;
  std::uint64_t page_serial = 0;
  auto TieFields() { return std::tie(block_bytes, page_bytes, offset_in_page, page_serial); }
};

// The response to a PageRequest for a block in a cuMemAlloc segment.
struct SegmentResponse {
  std::array<char, 64> ipc_handle{};
  std::uint64_t offset_in_segment = 0;
  auto TieFields() { return std::tie(ipc_handle, offset_in_segment); }
};

// Asks how much a ReleaseRequest could release. Changes nothing.
struct ReleasableRequest {
  DeviceUuid device{};
  auto TieFields() { return std::tie(device); }
};

struct ReleasableResponse {
  std::uint64_t bytes = 0;
  auto TieFields() { return std::tie(bytes); }
};

struct ReleaseRequest {
  DeviceUuid device{};
  std::uint64_t bytes = 0;
  auto TieFields() { return std::tie(device, bytes); }
};

struct ReleaseResponse {
  std::uint64_t bytes = 0;
  auto TieFields() { return std::tie(bytes); }
};

// The packet carries an in-memory file that holds the serialized response.
struct LargeResponse {
  auto TieFields() { return std::tie(); }
};

struct StatusRequest {
  auto TieFields() { return std::tie(); }
};

// Also the response to SetOptionsRequest and TrimRequest.
struct StatusResponse {
  std::uint64_t released_bytes = 0;
  std::vector<PoolStatus> pools;
  auto TieFields() { return std::tie(released_bytes, pools); }
};

struct SetOptionsRequest {
  std::string text;
  auto TieFields() { return std::tie(text); }
};

struct TrimRequest {
  auto TieFields() { return std::tie(); }
};

struct SnapshotRequest {
  std::optional<std::uint64_t> pool_id;
  auto TieFields() { return std::tie(pool_id); }
};

struct SnapshotResponse {
  std::string text;  // The content of the file.
  auto TieFields() { return std::tie(text); }
};

using IpcMessage =
    std::variant<ErrorResponse, PageRequest, PageResponse, SegmentResponse, ReleasableRequest,
                 ReleasableResponse, ReleaseRequest, ReleaseResponse, LargeResponse, StatusRequest,
                 StatusResponse, SetOptionsRequest, TrimRequest, SnapshotRequest, SnapshotResponse>;

std::string SerializeMessage(IpcMessage message);
// Nothing unless `bytes` is exactly one message of this version. The fields are not validated.
std::optional<IpcMessage> ParseMessage(std::string_view bytes);

// What Pool::Export returns. Its text is short enough for a CUipcMemHandle.
struct ExportTicket {
  std::uint64_t server_id = 0;
  ExportId block;
  bool operator==(const ExportTicket&) const = default;
};

std::string FormatTicket(const ExportTicket& ticket);
std::optional<ExportTicket> ParseTicket(std::string_view text);

}  // namespace millpond::internal
