// The emulated runtime's stream, event and graph functions.
#include <bit>

#include "bench/emulator/runtime.h"

// CUDA 13's header declares only the _v3 signature.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                              CUgraph*, const CUgraphNode**, size_t*);

namespace millpond::emulator {
extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned int flags, int priority) {
  MILLPOND_FORWARD(cuStreamCreateWithPriority(pStream, flags, priority));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  MILLPOND_FORWARD(cuStreamCreate(pStream, flags));
}
cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { MILLPOND_FORWARD(cuStreamDestroy(stream)); }
cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int* priority) {
  MILLPOND_FORWARD(cuStreamGetPriority(hStream, priority));
}
cudaError_t cudaStreamQuery(cudaStream_t stream) { MILLPOND_FORWARD(cuStreamQuery(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  MILLPOND_FORWARD(cuStreamSynchronize(stream));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  MILLPOND_FORWARD(cuStreamWaitEvent(stream, event, flags));
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  MILLPOND_FORWARD(cuLaunchHostFunc(stream, fn, userData));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  MILLPOND_FORWARD(cuEventCreate(event, flags));
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  MILLPOND_FORWARD(cuEventRecord(event, stream));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned int flags) {
  // Each graph launch records an external event, which is not modelled.
  return flags == cudaEventRecordExternal ? cudaSuccess : cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return ToRuntimeError(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return ToRuntimeError(cuEventSynchronize(event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return ToRuntimeError(cuEventDestroy(event)); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return ToRuntimeError(cuEventElapsedTime(ms, start, end));
}
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return ToRuntimeError(cuIpcGetEventHandle(reinterpret_cast<CUipcEventHandle*>(handle), event));
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  MILLPOND_FORWARD(cuIpcOpenEventHandle(event, std::bit_cast<CUipcEventHandle>(handle)));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return ToRuntimeError(
      cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  MILLPOND_FORWARD(cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  MILLPOND_FORWARD(cuStreamEndCapture(stream, pGraph));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  MILLPOND_FORWARD(
      cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(pCaptureStatus)));
}

// Defined by symbol name, because CUDA 12's header declares a different signature.
cudaError_t GetCaptureInfo(cudaStream_t stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                           CUgraph* graph, const CUgraphNode** dependencies, const void** edges,
                           size_t* count) __asm__("cudaStreamGetCaptureInfo");
cudaError_t GetCaptureInfo(cudaStream_t stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                           CUgraph* graph, const CUgraphNode** dependencies, const void** edges,
                           size_t* count) {
  if (edges != nullptr) *edges = nullptr;
  if (count != nullptr) *count = 0;
  MILLPOND_FORWARD(cuStreamGetCaptureInfo_v2(stream, status, id, graph, dependencies, count));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
  MILLPOND_FORWARD(cuGraphInstantiateWithFlags(pGraphExec, graph, flags));
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(pGraphExec, graph, flags);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* numNodes) {
  return ToRuntimeError(cuGraphGetNodes(graph, nodes, numNodes));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  MILLPOND_FORWARD(cuGraphLaunch(graphExec, stream));
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return ToRuntimeError(cuGraphDestroy(graph)); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return ToRuntimeError(cuGraphExecDestroy(graphExec));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object_out, void* ptr, cudaHostFn_t destroy,
                                 unsigned int initialRefcount, unsigned int flags) {
  return ToRuntimeError(cuUserObjectCreate(object_out, ptr, destroy, initialRefcount, flags));
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned int count) {
  return ToRuntimeError(cuUserObjectRelease(object, count));
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned int count, unsigned int flags) {
  return ToRuntimeError(cuGraphRetainUserObject(graph, object, count, flags));
}

}  // extern "C"
}  // namespace millpond::emulator
