// Usage: millpond_probe [NAME]. Runs one probe against the driver on the library path and prints
// its result, or lists the probes. One process runs one probe, because a probe can crash the
// driver.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "allocator/driver/cublas_api.h"
#include "allocator/driver/cudnn_api.h"
#include "bench/gpu/mapping.h"
#include "bench/testbed/testbed.h"

namespace millpond::bench {
namespace {

using Probe = std::function<std::string(Testbed&)>;
using Probes = std::map<std::string, Probe>;
constexpr std::size_t kPageBytes = 2 * kMiB;

std::string FormatResult(CUresult result) { return absl::StrCat(static_cast<int>(result)); }

std::string ReadByte(Testbed& testbed, CUdeviceptr address) {
  std::uint8_t byte = 0;
  MILLPOND_CUDA(MemcpyDtoHAsync, &byte, address, 1, nullptr);
  testbed.Synchronize();
  return absl::StrCat(byte);
}

void AddMemoryProbes(Probes& probes) {
  probes["granularity"] = [](Testbed&) {
    std::size_t bytes = 0;
    MILLPOND_CUDA(MemGetAllocationGranularity, &bytes, &kPageProperties,
                  CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return absl::StrCat(bytes);
  };
  probes["create-beyond-capacity"] = [](Testbed&) {
    CUmemGenericAllocationHandle page = 0;
    return FormatResult(Driver().MemCreate(&page, kTiB, &kPageProperties, 0));
  };
  probes["create-odd-size"] = [](Testbed&) {
    CUmemGenericAllocationHandle page = 0;
    return FormatResult(Driver().MemCreate(&page, kPageBytes + 4096, &kPageProperties, 0));
  };
  probes["reserve-four-tib"] = [](Testbed&) {
    CUdeviceptr address = 0;
    return FormatResult(Driver().MemAddressReserve(&address, 4 * kTiB, 0, 0, 0));
  };
  probes["map-over-a-mapping"] = [](Testbed&) {
    return FormatResult(
        Driver().MemMap(MapNewPages(1, kPageBytes), kPageBytes, 0, CreatePage(kPageBytes), 0));
  };
  probes["unmap-part-of-a-mapping"] = [](Testbed&) {
    return FormatResult(Driver().MemUnmap(MapNewPages(1, 2 * kPageBytes), kPageBytes));
  };
  probes["unmap-two-mappings"] = [](Testbed&) {
    return FormatResult(Driver().MemUnmap(MapNewPages(2, kPageBytes), 2 * kPageBytes));
  };
  probes["set-access-on-a-gap"] = [](Testbed&) {
    return FormatResult(
        Driver().MemSetAccess(ReserveAddressRange(kPageBytes), kPageBytes, &kPageAccess, 1));
  };
  probes["fill-across-pages"] = [](Testbed& testbed) {
    const CUdeviceptr boundary = MapNewPages(2, kPageBytes) + kPageBytes;
    MILLPOND_CUDA(MemsetD8Async, boundary - 256, 7, 512, nullptr);
    return ReadByte(testbed, boundary + 255);
  };
  probes["alias-behind-queued-work"] = [](Testbed& testbed) {
    const CUmemGenericAllocationHandle page = CreatePage(kPageBytes);
    CUstream stream = testbed.AddStream();
    const CUdeviceptr primary = MapPage(ReserveAddressRange(kPageBytes), kPageBytes, page);
    testbed.StallStream(stream);
    MILLPOND_CUDA(MemsetD8Async, primary, 1, 256, stream);
    MILLPOND_CUDA(MemsetD8Async, MapPage(ReserveAddressRange(kPageBytes), kPageBytes, page), 2, 256,
                  stream);
    testbed.Synchronize();
    return ReadByte(testbed, primary);
  };
  probes["malloc-charge-for-3-mib"] = [](Testbed&) {
    const std::size_t before = internal::Context::ReadMemory().free;
    CUdeviceptr address = 0;
    MILLPOND_CUDA(MemAlloc, &address, 3 * kMiB);
    return absl::StrCat(before - internal::Context::ReadMemory().free);
  };
}

template <typename Value>
Value GetPointerAttribute(CUpointer_attribute attribute, CUdeviceptr address) {
  Value value{};
  MILLPOND_CUDA(PointerGetAttribute, &value, attribute, address);
  return value;
}

std::string DescribeRange(CUdeviceptr base, CUdeviceptr address) {
  const auto start =
      GetPointerAttribute<CUdeviceptr>(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address);
  return absl::StrCat("offset ", start - base, ", size ",
                      GetPointerAttribute<std::size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, address));
}

void AddMappingProbes(Probes& probes) {
  probes["map-part-of-a-handle"] = [](Testbed&) {
    return FormatResult(Driver().MemMap(ReserveAddressRange(kPageBytes), kPageBytes, 0,
                                        CreatePage(2 * kPageBytes), 0));
  };
  probes["map-from-an-offset"] = [](Testbed&) {
    return FormatResult(Driver().MemMap(ReserveAddressRange(kPageBytes), kPageBytes, kPageBytes,
                                        CreatePage(2 * kPageBytes), 0));
  };
  probes["range-of-a-mapping"] = [](Testbed&) {
    const CUdeviceptr base = MapNewPages(4, kPageBytes);
    return DescribeRange(base, base + kPageBytes + 512);
  };
  probes["range-of-a-malloc"] = [](Testbed&) {
    CUdeviceptr base = 0;
    MILLPOND_CUDA(MemAlloc, &base, 3 * kMiB);
    return DescribeRange(base, base + 512);
  };
  for (const auto& [name, location] : {std::pair("host-handle", CU_MEM_LOCATION_TYPE_HOST),
                                       {"host-numa-handle", CU_MEM_LOCATION_TYPE_HOST_NUMA}}) {
    probes[absl::StrCat(name, "-beside-a-device-handle")] = [type = location](Testbed& testbed) {
      constexpr std::size_t kHostBytes = 256 * kMiB;
      const CUdeviceptr base =
          MapPage(ReserveAddressRange(kPageBytes + kHostBytes), kPageBytes, CreatePage(kPageBytes));
      const std::size_t free_bytes = internal::Context::ReadMemory().free;
      CUmemAllocationProp properties = kPageProperties;
      properties.location.type = type;
      CUmemGenericAllocationHandle handle = 0;
      MILLPOND_CUDA(MemCreate, &handle, kHostBytes, &properties, 0);
      const CUdeviceptr host = MapPage(base + kPageBytes, kHostBytes, handle);
      // Page tables take a little device memory.
      const bool is_charged = internal::Context::ReadMemory().free + kHostBytes / 2 < free_bytes;
      MILLPOND_CUDA(MemsetD8Async, host - 256, 7, 512, nullptr);
      return absl::StrCat("byte ", ReadByte(testbed, host + 255), ", memory type ",
                          GetPointerAttribute<unsigned>(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, host),
                          is_charged ? ", charged to the device" : ", not charged to the device");
    };
  }
}

// The objects that a call under test can use.
struct ProbeResources {
  explicit ProbeResources(Testbed& testbed)
      : captured(testbed.AddStream()),
        other(testbed.AddStream()),
        event(testbed.RecordEvent(other)) {
    MILLPOND_CUDA(MemAlloc, &allocation, kPageBytes);
    MILLPOND_CUDA(MemHostAlloc, &pinned, kPageBytes, 0);
    MILLPOND_CUDA(StreamCreate, &blocking, CU_STREAM_DEFAULT);
    testbed.Synchronize();
  }

  CUstream captured;
  CUstream other;
  CUevent event;
  CUstream blocking = nullptr;
  CUdeviceptr mapped = MapNewPages(1, kPageBytes);
  CUdeviceptr reserved = ReserveAddressRange(kPageBytes);
  CUmemGenericAllocationHandle handle = CreatePage(kPageBytes);
  CUdeviceptr allocation = 0;
  void* pinned = nullptr;
};
using Calls = std::map<std::string, std::function<CUresult(ProbeResources)>>;

Calls ListMemoryCalls() {
  return {
      {"malloc",
       [](ProbeResources resources) {
         return Driver().MemAlloc(&resources.allocation, kPageBytes);
       }},
      {"free", [](ProbeResources resources) { return Driver().MemFree(resources.allocation); }},
      {"free-host",
       [](ProbeResources resources) { return Driver().MemFreeHost(resources.pinned); }},
      {"create",
       [](ProbeResources resources) {
         return Driver().MemCreate(&resources.handle, kPageBytes, &kPageProperties, 0);
       }},
      {"map",
       [](ProbeResources resources) {
         return Driver().MemMap(resources.reserved, kPageBytes, 0, resources.handle, 0);
       }},
      {"set-access",
       [](ProbeResources resources) {
         return Driver().MemSetAccess(resources.mapped, kPageBytes, &kPageAccess, 1);
       }},
      {"unmap",
       [](ProbeResources resources) { return Driver().MemUnmap(resources.mapped, kPageBytes); }},
      {"release", [](ProbeResources resources) { return Driver().MemRelease(resources.handle); }},
  };
}

// Each probe reports whether a call waits for a kernel on another stream.
void AddBlockingProbes(Probes& probes) {
  for (const auto& [name, call] : ListMemoryCalls()) {
    probes[name + "-behind-a-kernel"] = [call = call](Testbed& testbed) {
      const ProbeResources resources(testbed);
      testbed.StallStream(resources.other);
      CUevent kernel_end = testbed.RecordEvent(resources.other);
      internal::Check(call(resources), "The call");
      return Driver().EventQuery(kernel_end) == CUDA_SUCCESS ? "waits" : "does not wait";
    };
  }
  probes["blocking-stream-event-behind-a-legacy-kernel"] = [](Testbed& testbed) {
    const ProbeResources resources(testbed);
    testbed.StallStream(CU_STREAM_LEGACY);
    CUevent kernel_end = testbed.RecordEvent(CU_STREAM_LEGACY);
    MILLPOND_CUDA(EventSynchronize, testbed.RecordEvent(resources.blocking));
    return Driver().EventQuery(kernel_end) == CUDA_SUCCESS ? "waits" : "does not wait";
  };
}

// Each probe reports the status of a call made during a capture, then that of cuStreamEndCapture.
void AddCaptureProbes(Probes& probes) {
  Calls calls = {
      {"stream-id",
       [](ProbeResources resources) {
         unsigned long long id = 0;
         return Driver().StreamGetId(resources.captured, &id);
       }},
      {"other-stream-query",
       [](ProbeResources resources) { return Driver().StreamQuery(resources.other); }},
      {"event-query",
       [](ProbeResources resources) { return Driver().EventQuery(resources.event); }},
      {"event-synchronize",
       [](ProbeResources resources) { return Driver().EventSynchronize(resources.event); }},
      {"outside-wait",
       [](ProbeResources resources) {
         return Driver().StreamWaitEvent(resources.captured, resources.event, 0);
       }},
      {"context-synchronize", [](ProbeResources) { return Driver().CtxSynchronize(); }},
  };
  calls.merge(ListMemoryCalls());
  for (const auto& [name, call] : calls) {
    for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED}) {
      const char* suffix =
          mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? "-in-capture" : "-in-capture-relaxed";
      probes[name + suffix] = [mode, call = call](Testbed& testbed) {
        const ProbeResources resources(testbed);
        MILLPOND_CUDA(StreamBeginCapture, resources.captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
        CUstreamCaptureMode exchanged = mode;
        MILLPOND_CUDA(ThreadExchangeStreamCaptureMode, &exchanged);
        const CUresult result = call(resources);
        CUgraph graph = nullptr;
        return FormatResult(result) + ", then " +
               FormatResult(Driver().StreamEndCapture(resources.captured, &graph));
      };
    }
  }
}

const char* DescribeCaptureStatus(CUstream stream) {
  CUstreamCaptureStatus status{};
  MILLPOND_CUDA(StreamIsCapturing, stream, &status);
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) return "invalidated";
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? "capturing" : "not capturing";
}

std::string EndCapture(CUstream stream) {
  CUgraph graph = nullptr;
  return "end capture " + FormatResult(Driver().StreamEndCapture(stream, &graph));
}

// The library waits for the legacy stream through an event on a blocking stream, because any use of
// the legacy stream itself invalidates a capture on a blocking stream.
std::string ProbeBlockingStreamEventDuringCapture(Testbed& testbed) {
  const ProbeResources resources(testbed);
  CUstream captured = nullptr;
  MILLPOND_CUDA(StreamCreate, &captured, CU_STREAM_DEFAULT);
  testbed.StallStream(CU_STREAM_LEGACY);
  CUevent kernel_end = testbed.RecordEvent(CU_STREAM_LEGACY);
  MILLPOND_CUDA(StreamBeginCapture, captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
  MILLPOND_CUDA(EventRecord, resources.event, resources.blocking);
  // A global capture prohibits cuEventQuery and cuEventSynchronize unless the thread is relaxed.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  MILLPOND_CUDA(ThreadExchangeStreamCaptureMode, &mode);
  if (Driver().EventQuery(kernel_end) != CUDA_ERROR_NOT_READY) {
    return "inconclusive: the legacy stream's kernel is not pending after cuEventRecord";
  }
  MILLPOND_CUDA(EventSynchronize, resources.event);
  const bool has_waited = Driver().EventQuery(kernel_end) == CUDA_SUCCESS;
  const char* status = DescribeCaptureStatus(captured);
  return absl::StrCat(has_waited ? "waits" : "does not wait", ", ", status, ", ",
                      EndCapture(captured));
}

// CaptureTracker detects the end of a capture from the status of a stream that it forks and joins.
std::string ProbeEmptyForkCaptureStatus(Testbed& testbed) {
  const ProbeResources resources(testbed);
  MILLPOND_CUDA(StreamBeginCapture, resources.captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
  testbed.OrderStreams(resources.captured, resources.other);
  testbed.OrderStreams(resources.other, resources.captured);
  MILLPOND_CUDA(MemsetD8Async, resources.allocation, 0, 1, resources.captured);
  const char* joined_status = DescribeCaptureStatus(resources.other);
  const std::string end_result = EndCapture(resources.captured);
  return absl::StrCat("after join: ", joined_status, ", ", end_result,
                      ", after end: ", DescribeCaptureStatus(resources.other));
}

void AddCaptureTrackingProbes(Probes& probes) {
  probes["blocking-stream-event-during-capture"] = ProbeBlockingStreamEventDuringCapture;
  probes["empty-fork-capture-status"] = ProbeEmptyForkCaptureStatus;
}

void AddLifetimeProbes(Probes& probes) {
  probes["stream-handle-recurs-at-once"] = [](Testbed&) {
    std::array<CUstream, 2> streams{};
    for (CUstream& stream : streams) {
      MILLPOND_CUDA(StreamCreate, &stream, 0);
      MILLPOND_CUDA(StreamDestroy, stream);
    }
    return streams[0] == streams[1] ? "yes" : "no";
  };
  probes["event-outlives-its-stream"] = [](Testbed& testbed) {
    CUstream stream = nullptr;
    MILLPOND_CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    testbed.StallStream(stream);
    CUevent event = testbed.RecordEvent(stream);
    MILLPOND_CUDA(StreamDestroy, stream);
    const std::string pending = FormatResult(Driver().EventQuery(event));
    return pending + ", then " + FormatResult(Driver().EventSynchronize(event));
  };
  probes["malloc-in-a-forked-child"] = [](Testbed&) {
    CUdeviceptr address = 0;
    if (fork() == 0) _exit(Driver().MemAlloc(&address, kPageBytes) == CUDA_SUCCESS ? 0 : 1);
    int status = 0;
    wait(&status);
    return status == 0 ? "works" : "fails";
  };
  probes["process-bytes-are-reported"] = [](Testbed& testbed) {
    MapNewPages(1, kPageBytes);
    return testbed.context().ReadProcessBytes() ? "yes" : "no";
  };
}

// These probes report the status of creating a library handle, and the memory that the first handle
// allocates.
void AddLibraryProbes(Probes& probes) {
  const std::map<std::string, std::function<int()>> create_functions = {
      {"cublas",
       [] {
         cublasContext* handle = nullptr;
         return internal::Cublas().create(&handle);
       }},
      {"cudnn",
       [] {
         cudnnContext* handle = nullptr;
         return internal::Cudnn().create(&handle);
       }},
  };
  for (const auto& [name, create] : create_functions) {
    probes[name + "-create-on-a-full-device"] = [create = create](Testbed&) {
      CUdeviceptr address = 0;
      for (std::size_t bytes = 64 * kGiB; bytes >= kPageBytes; bytes /= 2) {
        while (Driver().MemAlloc(&address, bytes) == CUDA_SUCCESS) {
        }
      }
      return absl::StrCat(create());
    };
    probes[name + "-create-in-a-thread-without-a-context"] = [create = create](Testbed&) {
      int status = 0;
      std::thread([&] { status = create(); }).join();
      return absl::StrCat(status);
    };
    probes[name + "-handle-mib"] = [create = create](Testbed&) {
      const std::size_t before = internal::Context::ReadMemory().free;
      create();
      return absl::StrCat((before - internal::Context::ReadMemory().free) / kMiB);
    };
  }
}

}  // namespace
}  // namespace millpond::bench

int main(int argument_count, char** arguments) {
  namespace bench = millpond::bench;
  bench::Probes probes;
  bench::AddMemoryProbes(probes);
  bench::AddMappingProbes(probes);
  bench::AddBlockingProbes(probes);
  bench::AddCaptureProbes(probes);
  bench::AddCaptureTrackingProbes(probes);
  bench::AddLifetimeProbes(probes);
  bench::AddLibraryProbes(probes);
  if (argument_count < 2) {
    for (const auto& [name, probe] : probes) std::cout << name << '\n';
    return 0;
  }
  try {
    // Never destroyed: a probe may leave the context in any state.
    static bench::Testbed& testbed = *bench::Testbed::CreateReal().release();
    std::cout << probes.at(arguments[1])(testbed) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
