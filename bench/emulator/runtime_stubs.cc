// Stubs for the functions of the runtime that frameworks require and the emulator does not model.
#include "bench/emulator/stubs.h"

constexpr int kNotSupported = 801;

// clang-format off
MILLPOND_STUB(cudaDeviceGetGraphMemAttribute)
MILLPOND_STUB(cudaDeviceSetGraphMemAttribute)
MILLPOND_STUB(cudaGetSymbolAddress) MILLPOND_STUB(cudaGraphAddNode)
MILLPOND_STUB(cudaGraphConditionalHandleCreate) MILLPOND_STUB(cudaGraphDebugDotPrint)
MILLPOND_STUB(cudaGraphNodeGetDependencies) MILLPOND_STUB(cudaKernelSetAttributeForDevice)
MILLPOND_STUB(cudaLibraryGetGlobal) MILLPOND_STUB(cudaLibraryGetKernel)
MILLPOND_STUB(cudaLibraryGetKernelCount) MILLPOND_STUB(cudaLibraryGetManaged)
MILLPOND_STUB(cudaLibraryGetUnifiedFunction) MILLPOND_STUB(cudaLibraryLoadData)
MILLPOND_STUB(cudaLibraryLoadFromFile) MILLPOND_STUB(cudaLibraryUnload)
MILLPOND_STUB(cudaMemcpyToSymbol) MILLPOND_STUB(cudaOccupancyMaxActiveClusters)
MILLPOND_STUB(cudaStreamAddCallback) MILLPOND_STUB(cudaStreamBeginCaptureToGraph)
MILLPOND_STUB(cudaMemcpyFromSymbol)
MILLPOND_STUB(cudaMemset2DAsync) MILLPOND_STUB(cudaStreamUpdateCaptureDependencies)
    // clang-format on
