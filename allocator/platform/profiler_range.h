#pragma once

namespace millpond::internal {

// An NVTX range in the domain "Millpond". Without an attached profiler it only tests a pointer.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();
};

}  // namespace millpond::internal
