#include "allocator/diagnostics/trace_recorder.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "allocator/base/errors.h"
#include "allocator/base/formats.h"
#include "allocator/diagnostics/file_names.h"

namespace millpond::internal {

namespace {

std::string FormatClientField(Client client) {
  if (!client) return "";
  const char* name = client.name().data();
  // A spreadsheet would evaluate a field that starts with one of these as a formula.
  const char* escape_prefix = std::strchr("=+-@\t\r", name[0]) != nullptr ? "'" : "";
  return absl::StrCat(",\"", escape_prefix, absl::StrReplaceAll(name, {{"\"", "\"\""}}), "\"");
}

struct ProcessRecorders {
  Mutex mutex;
  std::map<int, std::shared_ptr<TraceRecorder>> by_device ABSL_GUARDED_BY(mutex);
};

ProcessRecorders& GetProcessRecorders() {
  static auto& recorders = *new ProcessRecorders;
  return recorders;
}

}  // namespace

std::shared_ptr<TraceRecorder> TraceRecorder::GetProcessRecorder(Device device) {
  const char* path = std::getenv("MILLPOND_TRACE");
  if (path == nullptr || *path == 0) return nullptr;
  ProcessRecorders& recorders = GetProcessRecorders();
  const MutexLock lock(recorders.mutex);
  std::shared_ptr<TraceRecorder>& recorder = recorders.by_device[device.ordinal()];
  if (recorder == nullptr) {
    recorder = std::make_shared<TraceRecorder>(path, Naming::kShared, device.ordinal());
  }
  return recorder;
}

std::shared_ptr<TraceRecorder> TraceRecorder::FindProcessRecorder(Device device) {
  ProcessRecorders& recorders = GetProcessRecorders();
  const MutexLock lock(recorders.mutex);
  return recorders.by_device[device.ordinal()];
}

TraceRecorder::TraceRecorder(const std::filesystem::path& path, Naming naming, int device)
    : file_(nullptr, std::fclose), rows_(FormatTraceHeader()) {
  for (int attempt = 1; file_ == nullptr; ++attempt) {
    path_ = naming == Naming::kShared ? FormatSharedFileName(path, device, attempt) : path.string();
    file_ = CreateNewFile(path_);
    if (file_ == nullptr && (errno != EEXIST || naming == Naming::kExact)) {
      ThrowInvalidArgument(
          absl::StrFormat("Cannot write the trace %s: %s.", path_, std::strerror(errno)));
    }
  }
}

void TraceRecorder::RecordFrees(const std::vector<BlockInfo>& blocks) {
  for (const BlockInfo& block : blocks) {
    if (block.state != BlockState::kLive) continue;
    RecordEvent({.kind = Event::Kind::kFree,
                 .address = block.address,
                 .stream = block.stream.value_or(Stream::Legacy())});
  }
  Flush();
}

void TraceRecorder::RecordEvent(const Event& event) {
  if (event.kind == Event::Kind::kOutOfMemory) {
    const MutexLock lock(rows_mutex_);
    absl::StrAppend(&rows_, "oom,,", event.bytes, ",\n");
  }
  if (!event.stream) return;
  CUstream handle = event.stream->handle();
  const MutexLock lock(rows_mutex_);
  const std::size_t stream =
      stream_indices_.try_emplace({handle, GetThreadKeyOf(handle)}, stream_indices_.size())
          .first->second;
  if (event.kind == Event::Kind::kAllocate) {
    absl::StrAppend(&rows_, "alloc,", block_ids_[event.address] = next_block_id_++, ",",
                    event.bytes, ",", stream, FormatClientField(event.client), "\n");
    if (event.is_on_host) absl::StrAppend(&rows_, "overflow,,", event.bytes, ",\n");
  } else if (const auto id = block_ids_.find(event.address); id != block_ids_.end()) {
    const bool is_free = event.kind == Event::Kind::kFree;
    absl::StrAppend(&rows_, is_free ? "free," : "use,", id->second, ",,", stream, "\n");
    if (is_free) block_ids_.erase(id);
  }
}

void TraceRecorder::Flush() {
  const MutexLock file_lock(file_mutex_);
  std::string rows;
  {
    const MutexLock lock(rows_mutex_);
    rows.swap(rows_);
  }
  if (file_ == nullptr || rows.empty()) return;
  if (std::fputs(rows.c_str(), file_.get()) >= 0 && std::fflush(file_.get()) == 0) return;
  // A write error stops the recording, and must not fail the job.
  absl::FPrintF(stderr, "millpond: the trace %s ends early: %s.\n", path_, std::strerror(errno));
  file_.reset();
}

}  // namespace millpond::internal
