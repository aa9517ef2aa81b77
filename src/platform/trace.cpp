#include "platform/trace.h"

#include <utility>

#include "base/fork.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

namespace tensorferry::detail {
namespace {

struct TraceDomain {
  TraceDomain() {
    // NVTX's first call holds a spin lock, and fills a table that a second caller reads without it.
    static constinit std::mutex first_call;
    const ForkSafeLock lock(first_call);
    handle = nvtxDomainCreateA("TensorFerry");
  }

  nvtxDomainHandle_t handle;
};

nvtxDomainHandle_t trace_domain() { return per_process<TraceDomain>().handle; }

nvtxEventAttributes_t trace_event(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  return event;
}

}  // namespace

TraceRange::TraceRange(const char* name, uint64_t bytes) {
  nvtxEventAttributes_t event = trace_event(name);
  event.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  event.payload.ullValue = bytes;
  id_ = nvtxDomainRangeStartEx(trace_domain(), &event);
}

void TraceRange::end() {
  if (id_ != 0) nvtxDomainRangeEnd(trace_domain(), std::exchange(id_, 0));
}

TraceScope::TraceScope(const char* name) {
  const nvtxEventAttributes_t event = trace_event(name);
  nvtxDomainRangePushEx(trace_domain(), &event);
}

TraceScope::~TraceScope() { nvtxDomainRangePop(trace_domain()); }

}  // namespace tensorferry::detail
#else
namespace tensorferry::detail {

TraceRange::TraceRange(const char* /*name*/, uint64_t /*bytes*/) {}
void TraceRange::end() { id_ = 0; }
TraceScope::TraceScope(const char* /*name*/) {}
TraceScope::~TraceScope() = default;

}  // namespace tensorferry::detail
#endif
