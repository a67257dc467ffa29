// The emulated driver's memcpy and memset functions. They take effect immediately; a program that
// could observe this has a race, which RaceDetector reports.
#include <algorithm>

#include "bench/emulator/machine.h"

namespace millpond::emulator {
namespace {

constexpr std::size_t kCopyChunkBytes = std::size_t{1} << 20;

void EnqueueAccess(CallScope& call, Stream& stream, Address address, std::size_t bytes,
                   bool writes) {
  if (IsOnDevice(address) || call->memory.IsPinned(address)) {
    call->streams.Launch(stream,
                         {.address = address, .bytes = bytes, .writes = writes, .is_copy = true});
  }
}

// Only cuMemcpyPeer can access a mapping without cuMemSetAccess for the stream's device.
void RequireAccess(CallScope& call, const Stream& stream, Address address) {
  if (!IsOnDevice(address)) return;
  if (call->memory.IsReservedButUnmapped(address)) call->memory.ReportUnmappedAccess(address);
  const Mapping& mapping = call->memory.GetMapping(address);
  Require(mapping.is_allocation || mapping.IsAccessibleTo(stream.device));
}

void CopyContents(Memory& memory, Address destination, Address source, std::size_t bytes) {
  if (IsOnDevice(destination) && IsOnDevice(source) && memory.IsUnwritten(source, bytes)) {
    return memory.Clear(destination, bytes);
  }
  if (!IsOnDevice(destination) && IsOnDevice(source)) {
    return memory.Read(source, {reinterpret_cast<std::byte*>(destination), bytes});
  }
  if (IsOnDevice(destination) && !IsOnDevice(source)) {
    return memory.Write(destination, {reinterpret_cast<const std::byte*>(source), bytes});
  }
  std::vector<std::byte> buffer;
  for (std::size_t offset = 0; offset < bytes; offset += kCopyChunkBytes) {
    buffer.resize(std::min(kCopyChunkBytes, bytes - offset));
    memory.Read(source + offset, buffer);
    memory.Write(destination + offset, buffer);
  }
}

struct PitchedAddress {
  Address address = 0;
  std::size_t pitch = 0;
};

CUresult CopyRows(PitchedAddress destination, PitchedAddress source, std::size_t width,
                  std::size_t height, CUstream handle, bool is_peer_copy = false) {
  return RunDriverCall([&](CallScope& call) {
    Stream& stream = call.stream(handle);
    if (width == 0 || height == 0) return;
    for (const PitchedAddress& operand : {source, destination}) {
      if (!is_peer_copy) RequireAccess(call, stream, operand.address);
    }
    for (std::size_t row = 0; row < height; ++row) {
      const Address source_row = source.address + row * source.pitch;
      const Address destination_row = destination.address + row * destination.pitch;
      if (call->config.copies_contents)
        CopyContents(call->memory, destination_row, source_row, width);
      EnqueueAccess(call, stream, source_row, width, /*writes=*/false);
      EnqueueAccess(call, stream, destination_row, width, /*writes=*/true);
    }
    if (IsOnDevice(destination.address) != IsOnDevice(source.address)) {
      ++call->counts.host_copies;
      call->counts.host_copy_bytes += width * height;
    }
    // A copy to pageable host memory is synchronous.
    if (!IsOnDevice(destination.address) && !call->memory.IsPinned(destination.address) &&
        !stream.IsCapturing()) {
      const SyncPoint sync_point = call->streams.GetSyncPoint(stream);
      call.WaitForSyncPoints({&sync_point, 1});
    }
  });
}

template <typename Value>
CUresult FillMemory(Address address, Value value, std::size_t count, CUstream handle) {
  return RunDriverCall([&](CallScope& call) {
    Stream& stream = call.stream(handle);
    const std::size_t bytes = count * sizeof value;
    if (bytes == 0) return;
    RequireAccess(call, stream, address);
    if (value == 0) {
      call->memory.Clear(address, bytes);
    } else {
      const std::vector<Value> values(std::min(bytes, kCopyChunkBytes) / sizeof value, value);
      for (std::size_t offset = 0; offset < bytes; offset += kCopyChunkBytes) {
        call->memory.Write(
            address + offset,
            std::as_bytes(std::span(values)).first(std::min(kCopyChunkBytes, bytes - offset)));
      }
    }
    EnqueueAccess(call, stream, address, bytes, /*writes=*/true);
  });
}

}  // namespace

extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  return CopyRows({dst}, {src}, ByteCount, 1, hStream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount,
                           CUstream hStream) {
  return cuMemcpyAsync(dstDevice, reinterpret_cast<Address>(srcHost), ByteCount, hStream);
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return cuMemcpyAsync(reinterpret_cast<Address>(dstHost), srcDevice, ByteCount, hStream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return cuMemcpyAsync(dstDevice, srcDevice, ByteCount, hStream);
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount) {
  const CUresult result = cuMemcpyAsync(dst, src, ByteCount, nullptr);
  return result != CUDA_SUCCESS || (IsOnDevice(dst) && IsOnDevice(src))
             ? result
             : cuStreamSynchronize(nullptr);
}
CUresult cuMemcpyDtoD(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount) {
  return cuMemcpy(dstDevice, srcDevice, ByteCount);
}
CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount) {
  return cuMemcpy(dstDevice, reinterpret_cast<Address>(srcHost), ByteCount);
}
CUresult cuMemcpyDtoH(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
  return cuMemcpy(reinterpret_cast<Address>(dstHost), srcDevice, ByteCount);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext /*dstContext*/, CUdeviceptr srcDevice,
                           CUcontext /*srcContext*/, size_t ByteCount, CUstream hStream) {
  return CopyRows({dstDevice}, {srcDevice}, ByteCount, 1, hStream, /*is_peer_copy=*/true);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* pCopy, CUstream hStream) {
  const CUDA_MEMCPY2D& copy = *pCopy;
  if (copy.srcMemoryType != CU_MEMORYTYPE_UNIFIED || copy.dstMemoryType != CU_MEMORYTYPE_UNIFIED) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CopyRows({copy.dstDevice + copy.dstY * copy.dstPitch + copy.dstXInBytes, copy.dstPitch},
                  {copy.srcDevice + copy.srcY * copy.srcPitch + copy.srcXInBytes, copy.srcPitch},
                  copy.WidthInBytes, copy.Height, hStream);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return FillMemory(dstDevice, uc, N, hStream);
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned int ui, size_t N, CUstream hStream) {
  return FillMemory(dstDevice, ui, N, hStream);
}

CUresult cuMemsetD8(CUdeviceptr dstDevice, unsigned char uc, size_t N) {
  return FillMemory(dstDevice, uc, N, nullptr);
}
CUresult cuMemsetD32(CUdeviceptr dstDevice, unsigned int ui, size_t N) {
  return FillMemory(dstDevice, ui, N, nullptr);
}

}  // extern "C"
}  // namespace millpond::emulator
