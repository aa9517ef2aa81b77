// Attaches to NVTX as a profiler does, through NVTX_INJECTION64_PATH, and prints the ranges.
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>

namespace {

nvtxRangeId_t start(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* event) {
  static std::atomic<nvtxRangeId_t> last{0};
  const nvtxRangeId_t id = ++last;
  std::printf("start %" PRIu64 " %s %" PRIu64 "\n", id, event->message.ascii, event->payload.ullValue);
  return id;
}

void end(nvtxDomainHandle_t /*domain*/, nvtxRangeId_t id) { std::printf("end %" PRIu64 "\n", id); }
int push(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* event) {
  return std::printf("push %s\n", event->message.ascii);
}
int pop(nvtxDomainHandle_t /*domain*/) { return std::printf("pop\n"); }

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t find_table) {
  NvtxFunctionTable slots = nullptr;
  unsigned count = 0;
  static_cast<const NvtxExportTableCallbacks*>(find_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &slots, &count);
  *slots[NVTX_CBID_CORE2_DomainRangeStartEx] = reinterpret_cast<NvtxFunctionPointer>(start);
  *slots[NVTX_CBID_CORE2_DomainRangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end);
  *slots[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *slots[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
