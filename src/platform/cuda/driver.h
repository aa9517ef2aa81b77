#pragma once

#include <cuda.h>

#include <string>

// CUDA 13's header names only a later version, which drivers before 12.3 lack.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                              const CUgraphNode**, size_t*);

namespace tensorferry::detail {

#define TENSORFERRY_DRIVER_CALLS(CALL)         \
  CALL(cuCtxEnablePeerAccess)                  \
  CALL(cuCtxGetCurrent)                        \
  CALL(cuCtxGetDevice)                         \
  CALL(cuCtxGetStreamPriorityRange)            \
  CALL(cuCtxPopCurrent)                        \
  CALL(cuCtxPushCurrent)                       \
  CALL(cuDeviceGet)                            \
  CALL(cuDeviceGetAttribute)                   \
  CALL(cuDeviceGetCount)                       \
  CALL(cuDeviceGetName)                        \
  CALL(cuDeviceGetUuid)                        \
  CALL(cuDevicePrimaryCtxRetain)               \
  CALL(cuEventCreate)                          \
  CALL(cuEventDestroy)                         \
  CALL(cuEventQuery)                           \
  CALL(cuEventRecord)                          \
  CALL(cuEventSynchronize)                     \
  CALL(cuFuncGetAttribute)                     \
  CALL(cuFuncSetAttribute)                     \
  CALL(cuGetErrorName)                         \
  CALL(cuGraphAddHostNode)                     \
  CALL(cuInit)                                 \
  CALL(cuIpcCloseMemHandle)                    \
  CALL(cuIpcGetMemHandle)                      \
  CALL(cuIpcOpenMemHandle)                     \
  CALL(cuLaunchKernel)                         \
  CALL(cuLaunchKernelEx)                       \
  CALL(cuMemAddressFree)                       \
  CALL(cuMemAddressReserve)                    \
  CALL(cuMemAlloc)                             \
  CALL(cuMemCreate)                            \
  CALL(cuMemExportToShareableHandle)           \
  CALL(cuMemGetAccess)                         \
  CALL(cuMemGetAddressRange)                   \
  CALL(cuMemGetAllocationPropertiesFromHandle) \
  CALL(cuMemGetInfo)                           \
  CALL(cuMemHostAlloc)                         \
  CALL(cuMemImportFromShareableHandle)         \
  CALL(cuMemMap)                               \
  CALL(cuMemPoolGetAccess)                     \
  CALL(cuMemRelease)                           \
  CALL(cuMemRetainAllocationHandle)            \
  CALL(cuMemSetAccess)                         \
  CALL(cuMemUnmap)                             \
  CALL(cuMemcpyAsync)                          \
  CALL(cuModuleGetFunction)                    \
  CALL(cuModuleLoadData)                       \
  CALL(cuPointerGetAttributes)                 \
  CALL(cuStreamAddCallback)                    \
  CALL(cuStreamCreateWithPriority)             \
  CALL(cuStreamGetCaptureInfo_v2)              \
  CALL(cuStreamGetCtx)                         \
  CALL(cuStreamIsCapturing)                    \
  CALL(cuStreamSynchronize)                    \
  CALL(cuStreamWaitEvent)                      \
  CALL(cuThreadExchangeStreamCaptureMode)

// The driver's entry points, looked up at run time so that one build works with or without a GPU.
struct Driver {
#define TENSORFERRY_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TENSORFERRY_DRIVER_CALLS(TENSORFERRY_DECLARE)
#undef TENSORFERRY_DECLARE
};

// Null until the application has loaded the driver.
const Driver* loaded_driver();

// Loads the driver without initialising it. False where there is none.
bool load_driver();

// Loads and initialises the driver. False where there is none, or no GPU.
bool start_driver();

// Only after loaded_driver() has returned one.
const Driver& cuda();

// Throws "cannot <action>: <result>".
void check_cuda(CUresult result, const char* action);

// 0 where the driver does not know the attribute.
int device_attribute(CUdevice device, CUdevice_attribute which);

// As sysfs spells it.
std::string pci_address_of(CUdevice device);

// Makes a context current, and tells CUDA that this thread's calls have nothing to do with a graph capture: in the
// default mode, a query or an allocation here would break a capture on another thread.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUstreamCaptureMode previous_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_;
};

}  // namespace tensorferry::detail
