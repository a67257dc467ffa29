// A minimal profiler for NVTX_INJECTION64_PATH. It prints each range's domain, depth and name.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int range_depth = 0;

static nvtxDomainHandle_t CreateDomain(const char* name) { return (nvtxDomainHandle_t)name; }

static int PushRange(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  fprintf(stderr, "range %s %d %s\n", (const char*)domain, range_depth, attributes->message.ascii);
  return range_depth++;
}

static int PopRange(nvtxDomainHandle_t domain) {
  (void)domain;
  return --range_depth;
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_export_table) {
  const NvtxExportTableCallbacks* callbacks = get_export_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table = NULL;
  unsigned int size = 0;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size)) return 0;
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)CreateDomain;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)PushRange;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)PopRange;
  return 1;
}
