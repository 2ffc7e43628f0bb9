// A profiler built on NVIDIA's own NVTX header, which writes each range to standard error.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <utility>

namespace {

int push(const char* name) {
  return std::fprintf(stderr, "(%s", name);
}

int pop() {
  return std::fprintf(stderr, ")");
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX dictates it.
extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  const auto* version =
      static_cast<const NvtxExportTableVersionInfo*>(get_table(NVTX_ETID_VERSIONINFO));
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  if (version->struct_size != sizeof(*version) || version->version != NVTX_VERSION ||
      callbacks->struct_size != sizeof(*callbacks)) {
    return 0;
  }
  version->SetInjectionNvtxVersion(NVTX_VERSION);

  const std::pair<NvtxCallbackModule, unsigned> modules[] = {
      {NVTX_CB_MODULE_SYNC, NVTX_CBID_SYNC_SIZE},
      {NVTX_CB_MODULE_CORE2, NVTX_CBID_CORE2_SIZE},
      {NVTX_CB_MODULE_CUDART, NVTX_CBID_CUDART_SIZE},
      {NVTX_CB_MODULE_OPENCL, NVTX_CBID_OPENCL_SIZE},
      {NVTX_CB_MODULE_CUDA, NVTX_CBID_CUDA_SIZE},
      {NVTX_CB_MODULE_CORE, NVTX_CBID_CORE_SIZE}};
  NvtxFunctionTable table = nullptr;
  for (const auto& [number, wanted] : modules) {
    unsigned size = 0;
    if (callbacks->GetModuleFunctionTable(number, &table, &size) == 0 || size != wanted) return 0;
    for (unsigned index = 1; index < size; ++index) *table[index] = nullptr;
  }
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
