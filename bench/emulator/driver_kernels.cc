// The emulated driver's module and launch functions. Kernels compute nothing and access no memory.
#include <thread>

#include "bench/emulator/library_memory.h"
#include "bench/emulator/machine.h"

namespace millpond::emulator {
namespace {

constexpr double kKernelMicroseconds = 10;  // Nonzero, because programs divide by elapsed time.
constexpr int kRegisterCount = 32;
constexpr int kThreadsPerBlock = 1024;

CUresult CheckCurrentContext() {
  return RunDriverCall([](CallScope& call) { call.device(); });
}

CUresult Launch(unsigned block_count, unsigned thread_count, CUstream stream) {
  return RunDriverCall([&](CallScope& call) {
    Require(block_count > 0 && thread_count > 0);
    call.Launch(stream, {.microseconds = call->config.runs_a_program ? kKernelMicroseconds : 0});
    // A caller of cuLaunchKernel does not advance the clock through Emulator::clock.
    if (!call->config.runs_a_program) ++clock_ticks;
  });
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return CheckCurrentContext();
}
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned int /*numOptions*/,
                            CUjit_option* /*options*/, void** /*optionValues*/) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleLoad(CUmodule* module, const char* fname) {
  return cuModuleLoadData(module, fname);
}
CUresult cuModuleLoadFatBinary(CUmodule* module, const void* fatCubin) {
  return cuModuleLoadData(module, fatCubin);
}
CUresult cuModuleUnload(CUmodule /*hmod*/) { return CheckCurrentContext(); }

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* /*name*/) {
  return RunDriverCall([&](CallScope& /*call*/) { *hfunc = reinterpret_cast<CUfunction>(hmod); });
}

CUresult cuFuncLoad(CUfunction function) {
  return function == GetConvolutionFunction() ? MillpondEmulator()->LoadConvolutionKernels()
                                              : CheckCurrentContext();
}

CUresult cuFuncGetAttribute(int* pi, CUfunction_attribute attrib, CUfunction /*hfunc*/) {
  *pi = attrib == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreadsPerBlock
        : attrib == CU_FUNC_ATTRIBUTE_NUM_REGS            ? kRegisterCount
                                                          : 0;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction /*hfunc*/, CUfunction_attribute /*attrib*/, int /*value*/) {
  return CUDA_SUCCESS;
}
CUresult cuFuncSetCacheConfig(CUfunction /*hfunc*/, CUfunc_cache /*config*/) {
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, CUfunction /*func*/,
                                                     int blockSize, size_t /*dynamicSMemSize*/) {
  if (blockSize <= 0) return CUDA_ERROR_INVALID_VALUE;
  *numBlocks = std::min(2 * kThreadsPerBlock / blockSize, 32);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction /*f*/, unsigned int gridDimX, unsigned int /*gridDimY*/,
                        unsigned int /*gridDimZ*/, unsigned int blockDimX,
                        unsigned int /*blockDimY*/, unsigned int /*blockDimZ*/,
                        unsigned int /*sharedMemBytes*/, CUstream hStream, void** /*kernelParams*/,
                        void** /*extra*/) {
  return Launch(gridDimX, blockDimX, hStream);
}

CUresult cuLaunchCooperativeKernel(CUfunction /*f*/, unsigned int gridDimX,
                                   unsigned int /*gridDimY*/, unsigned int /*gridDimZ*/,
                                   unsigned int blockDimX, unsigned int /*blockDimY*/,
                                   unsigned int /*blockDimZ*/, unsigned int /*sharedMemBytes*/,
                                   CUstream hStream, void** /*kernelParams*/) {
  return Launch(gridDimX, blockDimX, hStream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction /*f*/, void** /*kernelParams*/,
                          void** /*extra*/) {
  return Launch(config->gridDimX, config->blockDimX, config->hStream);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return RunDriverCall([&](CallScope& call) {
    Stream& stream = call.stream(hStream);
    call->streams.Launch(stream, {.can_complete = [=] {
                           fn(userData);
                           return true;
                         }});
    if (!call->config.runs_a_program || stream.IsCapturing()) return;
    // The program may wait for `fn` with no further driver call, so a thread advances the stream.
    std::thread([sync_point = call->streams.GetSyncPoint(stream)] {
      RunDriverCall([&](CallScope& thread_call) {
        thread_call.WaitForSyncPoints({&sync_point, 1});
      });
    }).detach();
  });
}

}  // extern "C"
}  // namespace millpond::emulator
