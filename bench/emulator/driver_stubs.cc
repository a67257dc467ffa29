// Stubs for the functions of the driver that frameworks require and the emulator does not model.
#include "bench/emulator/stubs.h"

constexpr int kNotSupported = 801;

// clang-format off
MILLPOND_STUB(cuArray3DCreate) MILLPOND_STUB(cuArrayDestroy)
MILLPOND_STUB(cuCtxGetLimit) MILLPOND_STUB(cuCtxSetLimit)
MILLPOND_STUB(cuGraphChildGraphNodeGetGraph)
MILLPOND_STUB(cuGraphExecUpdate) MILLPOND_STUB(cuGraphInstantiateWithParams)
MILLPOND_STUB(cuGraphNodeFindInClone) MILLPOND_STUB(cuGraphNodeSetParams)
MILLPOND_STUB(cuGraphReleaseUserObject) MILLPOND_STUB(cuGraphicsUnmapResources)
MILLPOND_STUB(cuGraphicsUnregisterResource)
MILLPOND_STUB(cuLibraryGetKernel) MILLPOND_STUB(cuLibraryLoadData)
MILLPOND_STUB(cuLibraryLoadFromFile) MILLPOND_STUB(cuLibraryUnload)
MILLPOND_STUB(cuLinkAddData_v2) MILLPOND_STUB(cuLinkComplete) MILLPOND_STUB(cuLinkCreate_v2)
MILLPOND_STUB(cuLinkDestroy)
MILLPOND_STUB(cuMemPoolImportFromShareableHandle) MILLPOND_STUB(cuMemPoolImportPointer)
MILLPOND_STUB(cuMipmappedArrayCreate) MILLPOND_STUB(cuMipmappedArrayDestroy)
MILLPOND_STUB(cuMipmappedArrayGetLevel) MILLPOND_STUB(cuStreamWriteValue32)
MILLPOND_STUB(cuSurfObjectCreate) MILLPOND_STUB(cuSurfObjectDestroy)
MILLPOND_STUB(cuTensorMapEncodeTiled) MILLPOND_STUB(cuTexObjectCreate)
MILLPOND_STUB(cuTexObjectDestroy)
    // clang-format on
