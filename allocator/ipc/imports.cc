// Mapping what another process has exported.
#include <bit>
#include <cerrno>
#include <list>
#include <map>
#include <system_error>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "allocator/base/errors.h"
#include "allocator/base/mutex.h"
#include "allocator/ipc/addresses.h"
#include "allocator/ipc/exports.h"
#include "allocator/platform/process.h"

namespace millpond::internal {
namespace {

// The exporter may be waiting for a memory call of another of its threads.
constexpr std::chrono::seconds kPageRequestTimeout{5};
constexpr std::chrono::milliseconds kConnectRetryDelay{10};

// Another process's pages, mapped contiguously, or one of its cuMemAlloc segments.
class ImportedMemory {
 public:
  explicit ImportedMemory(std::shared_ptr<PoolMemory> pool) : pool_(std::move(pool)) {}
  ImportedMemory(const ImportedMemory&) = delete;
  ImportedMemory& operator=(const ImportedMemory&) = delete;

  ~ImportedMemory() {
    if (!IsCudaUsable()) return;
    try {
      const DriverScope scope(pool_->device().context());
      if (address_ || segment_ != 0) Check(Cuda().CtxSynchronize(), "cuCtxSynchronize");
      if (segment_ != 0) Cuda().IpcCloseMemHandle(segment_);
      pool_->ReleaseImportedPages(pages_, address_);
    } catch (const Error&) {
      // Work may still touch the memory, or the context has a sticky error. It ends with the
      // context.
    }
  }

  const std::shared_ptr<PoolMemory>& pool() const { return pool_; }

  Address address() const { return address_.value_or(0); }
  std::size_t GetFirstPageBytes() const { return pages_.front().size; }

  Address OpenSegment(const CUipcMemHandle& handle) {
    Check(Cuda().IpcOpenMemHandle(&segment_, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          "cuIpcOpenMemHandle");
    return segment_;
  }

  void AddPage(const FileDescriptor& descriptor, std::size_t size) {
    Page page{{.size = size}};
    Check(Cuda().MemImportFromShareableHandle(
              &page.handle, reinterpret_cast<void*>(std::intptr_t{descriptor.number()}),
              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          "cuMemImportFromShareableHandle");
    pages_.push_back(page);
  }

  Address MapPages() {
    address_ = pool_->MapImportedPages(pages_);
    if (!address_) throw Error(ErrorCode::kDriver, "The driver failed to map the imported block.");
    return *address_;
  }

 private:
  std::shared_ptr<PoolMemory> pool_;
  std::vector<Page> pages_;
  std::optional<Address> address_;
  CUdeviceptr segment_ = 0;
};

// Unmapping synchronizes the device, which would invalidate a capture. During a capture it is
// deferred until the next import is destroyed.
void DestroyImport(ImportedMemory* imported) {
  struct DeferredImports {
    Mutex mutex;
    std::list<std::unique_ptr<ImportedMemory>> blocks ABSL_GUARDED_BY(mutex);
  };
  if (!IsCudaUsable()) return;
  static auto& deferred = *new DeferredImports;
  std::list<std::unique_ptr<ImportedMemory>> blocks;
  {
    const MutexLock lock(deferred.mutex);
    blocks.swap(deferred.blocks);
  }
  blocks.emplace_back(imported);
  for (std::unique_ptr<ImportedMemory>& block : blocks) {
    const std::shared_ptr<PoolMemory> pool = block->pool();
    try {
      if (const NoCaptureScope no_capture(pool->device().captures()); no_capture) block.reset();
    } catch (const Error&) {
      // The next import that is destroyed retries it.
    }
  }
  blocks.remove(nullptr);
  const MutexLock lock(deferred.mutex);
  deferred.blocks.splice(deferred.blocks.end(), blocks);
}

// The imported pages that several blocks can share.
class SharedPageTable {
 public:
  // The importing pool, the exporter's server and pool, and an address in the exporter.
  using Key = std::tuple<const PoolMemory*, ServerId, std::uint64_t, Address>;
  struct SharedPage {
    std::shared_ptr<ImportedMemory> memory;
    std::uint64_t serial = 0;
  };

  static SharedPageTable& Get() {
    static auto& table = *new SharedPageTable;
    return table;
  }

  // Returns the last page that starts at or before the key's address. The exporter confirms by the
  // serial whether that page holds the block.
  SharedPage FindCandidate(const Key& key) {
    const MutexLock lock(mutex_);
    const auto next = entries_.upper_bound(key);
    if (next == entries_.begin()) return {};
    const auto& [found_key, entry] = *std::prev(next);
    Key same_exporter = key;
    std::get<3>(same_exporter) = std::get<3>(found_key);
    if (found_key != same_exporter) return {};
    std::shared_ptr<ImportedMemory> memory = entry.memory.lock();
    const std::uint64_t serial = memory != nullptr ? entry.serial : 0;
    return {std::move(memory), serial};
  }

  void Insert(const Key& key, const SharedPage& page) {
    const MutexLock lock(mutex_);
    if (entries_.size() >= next_sweep_size_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.memory.expired(); });
      next_sweep_size_ = 2 * entries_.size() + 1;
    }
    entries_[key] = {page.memory, page.serial};
  }

 private:
  struct Entry {
    std::weak_ptr<ImportedMemory> memory;
    std::uint64_t serial = 0;
  };

  Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::size_t next_sweep_size_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Other blocks may keep `memory` mapped, in which case its destructor does not synchronize.
void SynchronizeImporter(const std::shared_ptr<ImportedMemory>& memory) {
  if (!IsCudaUsable()) return;
  try {
    const DriverScope scope(memory->pool()->device().context());
    if (const NoCaptureScope no_capture(memory->pool()->device().captures()); no_capture)
      Check(Cuda().CtxSynchronize(), "cuCtxSynchronize");
  } catch (const Error&) {
    // A sticky error has ended all work.
  }
}

[[noreturn]] void ThrowExporterTimeout() {
  ThrowInvalidArgument(absl::StrFormat(
      "The process that exported this block did not respond within %d seconds. Check whether it "
      "is stopped or suspended in a debugger.",
      kPageRequestTimeout.count()));
}

[[noreturn]] void ThrowExporterUnreachable() {
  ThrowInvalidArgument(
      "The process that exported this block cannot be reached. It must stay alive while others use "
      "the block, and run as the same user in the same network namespace.");
}

[[noreturn]] void ThrowInvalidResponse() {
  ThrowInvalidArgument("The process that exported this block sent an invalid response.");
}

LocalSocket ConnectToExporter(ServerId server_id) {
  const Deadline deadline = Deadline::clock::now() + kPageRequestTimeout;
  LocalSocket connection;
  while (!(connection = LocalSocket::Connect(FormatServerName(server_id))).is_open()) {
    if (connection.error_number() == ECONNREFUSED) ThrowExporterUnreachable();
    if (connection.error_number() != EAGAIN) {
      throw std::system_error(connection.error_number(), std::generic_category(),
                              "Millpond cannot open a socket to the exporting process");
    }
    if (Deadline::clock::now() >= deadline) ThrowExporterTimeout();
    std::this_thread::sleep_for(kConnectRetryDelay);
  }
  if (connection.GetPeerUserId() != GetEffectiveUserId()) ThrowExporterUnreachable();
  return connection;
}

Packet RequestPage(LocalSocket& connection, const PageRequest& request) {
  if (!connection.Send({SerializeMessage(request)})) ThrowExporterUnreachable();
  if (!connection.WaitUntilReadable(Deadline::clock::now() + kPageRequestTimeout))
    ThrowExporterTimeout();
  std::optional<Packet> response = connection.Receive();
  if (!response) ThrowExporterUnreachable();
  return *std::move(response);
}

IpcMessage ParsePageResponse(const Packet& packet) {
  std::optional<IpcMessage> response = ParseMessage(packet.bytes);
  if (!response) ThrowInvalidResponse();
  if (auto* error = std::get_if<ErrorResponse>(&*response)) {
    std::erase_if(error->message, [](char byte) { return !absl::ascii_isprint(byte); });
    ThrowInvalidArgument("The exporting process rejected the ticket: " + error->message);
  }
  return *std::move(response);
}

}  // namespace

std::shared_ptr<void> ImportBlock(const std::shared_ptr<PoolMemory>& pool, std::string_view text,
                                  bool should_synchronize) {
  RequireDeviceMemory(*pool);
  const std::optional<ExportTicket> ticket = ParseTicket(text);
  if (!ticket)
    ThrowInvalidArgument("This is not a ticket that this version of Millpond has exported.");
  const DriverScope scope(pool->device().context());
  std::shared_ptr<ImportedMemory> imported(new ImportedMemory(pool), DestroyImport);
  const auto make_pointer = [&](Address address) {
    return std::shared_ptr<void>(
        reinterpret_cast<void*>(address),
        [memory = std::move(imported), should_synchronize](void* /*pointer*/) mutable {
          if (should_synchronize) SynchronizeImporter(memory);
          memory.reset();
        });
  };
  const auto make_key = [&](Address address) {
    return SharedPageTable::Key(pool.get(), ticket->server_id, ticket->block.pool_id, address);
  };
  SharedPageTable::SharedPage candidate =
      SharedPageTable::Get().FindCandidate(make_key(ticket->block.address));
  LocalSocket connection = ConnectToExporter(ticket->server_id);
  PageRequest request{.block = ticket->block, .mapped_page_serial = candidate.serial};
  PageResponse first_page;
  do {
    const Packet packet = RequestPage(connection, request);
    const IpcMessage response = ParsePageResponse(packet);
    const bool is_first = request.offset == 0;
    if (const auto* segment = std::get_if<SegmentResponse>(&response); segment && is_first) {
      return make_pointer(
          imported->OpenSegment(std::bit_cast<CUipcMemHandle>(segment->ipc_handle)) +
          segment->offset_in_segment);
    }
    const auto* page = std::get_if<PageResponse>(&response);
    if (page == nullptr || page->block_bytes > kLargestRequest ||
        page->page_bytes > kLargestRequest ||
        page->offset_in_page >= (is_first ? page->page_bytes : 1) || page->page_bytes == 0) {
      ThrowInvalidResponse();
    }
    if (is_first && candidate.memory != nullptr && page->page_serial == candidate.serial &&
        page->offset_in_page + page->block_bytes <= candidate.memory->GetFirstPageBytes()) {
      imported = std::move(candidate.memory);
      return make_pointer(imported->address() + page->offset_in_page);
    }
    if (!packet.descriptor.is_open()) {
      ThrowInvalidArgument(
          "The exported page arrived without its file descriptor. Check `ulimit -n`.");
    }
    if (is_first) first_page = *page;
    imported->AddPage(packet.descriptor, page->page_bytes);
    request.mapped_page_serial = 0;
    request.offset += page->page_bytes - page->offset_in_page;
  } while (request.offset < first_page.block_bytes);
  const Address address = imported->MapPages() + first_page.offset_in_page;
  if (first_page.offset_in_page + first_page.block_bytes <= first_page.page_bytes) {
    SharedPageTable::Get().Insert(make_key(ticket->block.address - first_page.offset_in_page),
                                  {imported, first_page.page_serial});
  }
  return make_pointer(address);
}

}  // namespace millpond::internal
