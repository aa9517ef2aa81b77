#include "platform/cuda/launcher.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "platform/cuda/access.h"

namespace tensorferry::detail {
namespace {

// Two kernels share an SM only if they divide its memory alike. This asks for the room of two blocks.
int shared_percent(CUdevice device) {
  constexpr int kWantedBytes = 100 * 1024;
  const int bytes = device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  return 100 * kWantedBytes / std::max(bytes, kWantedBytes);
}

// Never unloaded: that synchronises the device, and a captured graph may still name the kernel.
CUmodule module_for(CUcontext context, const void* image) {
  struct Modules {
    std::mutex mutex;
    std::map<std::pair<CUcontext, const void*>, CUmodule> loaded;
  };
  auto& modules = per_process<Modules>();
  const std::lock_guard lock(modules.mutex);
  CUmodule& module = modules.loaded[{context, image}];
  if (module == nullptr) check_cuda(cuda().cuModuleLoadData(&module, image), "load a kernel");
  return module;
}

int attribute_of(CUfunction function, CUfunction_attribute attribute) {
  int value = 0;
  check_cuda(cuda().cuFuncGetAttribute(&value, attribute, function), "inspect a kernel");
  return value;
}

std::optional<uint64_t> capture_id(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  check_cuda(cuda().cuStreamGetCaptureInfo_v2(stream, &status, &id, nullptr, nullptr, nullptr), "inspect the stream");
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? std::nullopt : std::optional<uint64_t>(id);
}

class CudaLauncher final : public GpuLauncher {
 public:
  CudaLauncher(CUcontext context, CUdevice device) : context_(context), device_(device) {
    const ContextScope scope(context_);
    check_cuda(cuda().cuEventCreate(&last_launch_, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
  }

  ~CudaLauncher() override {
    const ContextScope scope(context_);
    cuda().cuEventDestroy(last_launch_);
  }

  GpuKernel load(const void* image, const char* name) override {
    const ContextScope scope(context_);
    CUfunction function = nullptr;
    check_cuda(cuda().cuModuleGetFunction(&function, module_for(context_, image), name), "find a kernel");
    check_cuda(cuda().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                         shared_percent(device_)),
               "set up a kernel");
    // The version of the code, not of the GPU: PTX for sm_80 has no instruction to wait with.
    return {function, static_cast<unsigned>(attribute_of(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)),
            attribute_of(function, CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90};
  }

  void launch(const GpuKernel& kernel, unsigned blocks, unsigned threads, const void* argument,
              uintptr_t stream) override {
    CUlaunchAttribute early_start{};
    early_start.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early_start.value.programmaticStreamSerializationAllowed = 1;
    auto* handle = reinterpret_cast<CUstream>(stream);
    const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, 0, handle, &early_start, kernel.starts_early ? 1U : 0U};
    void* parameter = const_cast<void*>(argument);

    const ContextScope scope(context_);
    const bool is_eager = !capture_id(handle);
    if (is_eager && last_stream_ && (*last_stream_ != handle || handle == CU_STREAM_PER_THREAD)) {
      check_cuda(cuda().cuStreamWaitEvent(handle, last_launch_, 0), "order the stream after the previous call");
    }
    check_cuda(cuda().cuLaunchKernelEx(&config, static_cast<CUfunction>(kernel.function), &parameter, nullptr),
               "launch a kernel on the stream");
    if (!is_eager) return;
    check_cuda(cuda().cuEventRecord(last_launch_, handle), "record a CUDA event");
    last_stream_ = handle;
  }

  void wait() override {
    const ContextScope scope(context_);
    if (last_stream_) check_cuda(cuda().cuEventSynchronize(last_launch_), "finish the work on a CUDA stream");
  }

  std::optional<uint64_t> capture_of(uintptr_t stream) const override {
    const ContextScope scope(context_);
    return capture_id(reinterpret_cast<CUstream>(stream));
  }

  void call_at_each_replay(uintptr_t stream, void (*function)(void*), void* argument) override {
    const ContextScope scope(context_);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = nullptr;
    check_cuda(cuda().cuStreamGetCaptureInfo_v2(reinterpret_cast<CUstream>(stream), &status, nullptr, &graph, nullptr,
                                                nullptr),
               "inspect the stream");
    const CUDA_HOST_NODE_PARAMS call{function, argument};
    CUgraphNode node = nullptr;
    check_cuda(cuda().cuGraphAddHostNode(&node, graph, nullptr, 0, &call), "add a host node to the graph");
  }

  bool reaches(const void* address) const override {
    unsigned type = 0;
    int ordinal = 0;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, attributes.size()> results{&type, &ordinal};
    cuda().cuPointerGetAttributes(attributes.size(), attributes.data(), results.data(),
                                  reinterpret_cast<CUdeviceptr>(address));
    if (type != 0 && ordinal == device_) return true;
    return type == CU_MEMORYTYPE_HOST && kernels_reach(context_, reinterpret_cast<uint64_t>(address));
  }

 private:
  CUcontext context_;
  CUdevice device_;
  CUevent last_launch_ = nullptr;
  std::optional<CUstream> last_stream_;
};

}  // namespace

std::unique_ptr<GpuLauncher> make_cuda_launcher(CUcontext context, CUdevice device) {
  return std::make_unique<CudaLauncher>(context, device);
}

}  // namespace tensorferry::detail
