#include "platform/gpu.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "base/error.h"
#include "platform/cuda/access.h"
#include "platform/cuda/driver.h"
#include "platform/cuda/launcher.h"
#include "platform/cuda/sharing.h"

// Embedded by the build.
extern "C" const unsigned char tensorferry_copy_kernel_image[];

namespace tensorferry::detail {
namespace {

struct PointerFacts {
  unsigned memory_type = 0;  // Stays 0 for memory that CUDA does not know.
  int ordinal = 0;
  CUcontext context = nullptr;
  CUdeviceptr device_address = 0;
  CUdeviceptr range_begin = 0;
  size_t range_size = 0;
};

PointerFacts inspect(uint64_t address) {
  PointerFacts facts;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_CONTEXT,          CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, attributes.size()> results{&facts.memory_type,    &facts.ordinal,     &facts.context,
                                               &facts.device_address, &facts.range_begin, &facts.range_size};
  const CUresult result = cuda().cuPointerGetAttributes(attributes.size(), attributes.data(), results.data(), address);
  return result == CUDA_SUCCESS ? facts : PointerFacts{};
}

class CudaEvent final : public GpuEvent {
 public:
  CudaEvent(CUcontext context, CUstream stream) : context_(context), stream_(stream) {
    const ContextScope scope(context_);
    check_cuda(cuda().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
    const CUresult result = cuda().cuEventRecord(event_, stream);
    if (result != CUDA_SUCCESS) cuda().cuEventDestroy(event_);
    check_cuda(result, "record a CUDA event");
  }

  ~CudaEvent() override {
    const ContextScope scope(context_);
    cuda().cuEventDestroy(event_);
  }

  bool reached() const override {
    const ContextScope scope(context_);
    const CUresult result = cuda().cuEventQuery(event_);
    if (result == CUDA_ERROR_NOT_READY) return false;
    check_cuda(result, "finish the work on a CUDA stream");
    return true;
  }

  // The default streams have the same handle in every context, and one of them in every thread.
  uintptr_t stream() const override {
    if (stream_ == CU_STREAM_PER_THREAD) return reinterpret_cast<uintptr_t>(this);
    if (stream_ == nullptr || stream_ == CU_STREAM_LEGACY) return reinterpret_cast<uintptr_t>(context_);
    return reinterpret_cast<uintptr_t>(stream_);
  }

 private:
  CUcontext context_;
  CUstream stream_;
  CUevent event_ = nullptr;
};

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int ordinal) {
    check_cuda(cuda().cuDeviceGet(&device_, ordinal), "find the GPU");
    CUuuid uuid;
    check_cuda(cuda().cuDeviceGetUuid(&uuid, device_), "identify the GPU");
    std::memcpy(uuid_.data(), &uuid, uuid_.size());
    check_cuda(cuda().cuDeviceGetAttribute(&sm_count_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device_),
               "count the GPU's SMs");
    check_cuda(cuda().cuDevicePrimaryCtxRetain(&context_, device_), "join the GPU's primary context");

    const ContextScope scope(context_);
    int lowest = 0;
    int highest = 0;
    check_cuda(cuda().cuCtxGetStreamPriorityRange(&lowest, &highest), "read the stream priorities");
    check_cuda(cuda().cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, highest), "create a CUDA stream");
    CUmodule module = nullptr;
    check_cuda(cuda().cuModuleLoadData(&module, tensorferry_copy_kernel_image), "load the copy kernel");
    check_cuda(cuda().cuModuleGetFunction(&kernel_, module, "tensorferry_copy"), "find the copy kernel");
  }

  CUcontext context() const { return context_; }
  const GpuUuid& uuid() const override { return uuid_; }
  unsigned sm_count() const override { return sm_count_; }
  uintptr_t stream() const override { return reinterpret_cast<uintptr_t>(stream_); }

  std::string pci_address() const override { return pci_address_of(device_); }

  void within_context(const std::function<void()>& calls) override {
    const ContextScope scope(context_);
    calls();
  }

  void start_callback_thread() override {
    if (has_callback_thread_) return;
    const ContextScope scope(context_);
    const CUstreamCallback nothing = [](CUstream, CUresult, void*) {};
    check_cuda(cuda().cuStreamAddCallback(stream_, nothing, nullptr, 0), "start CUDA's thread for stream callbacks");
    has_callback_thread_ = true;
  }

  std::byte* allocate_pinned(size_t length) override {
    const ContextScope scope(context_);
    void* memory = nullptr;
    check_cuda(cuda().cuMemHostAlloc(&memory, length, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
               "allocate pinned staging memory");
    return static_cast<std::byte*>(memory);
  }

  uint64_t allocate_vram(size_t length) override {
    const ContextScope scope(context_);
    if (const std::optional<uint64_t> chunk = allocate_lasting_fabric_chunk(context_, device_, length)) return *chunk;
    CUdeviceptr address = 0;
    check_cuda(cuda().cuMemAlloc(&address, length), "allocate VRAM for staging");
    return address;
  }

  size_t free_vram() override {
    const ContextScope scope(context_);
    size_t free = 0;
    size_t total = 0;
    check_cuda(cuda().cuMemGetInfo(&free, &total), "find out how much VRAM is free");
    return free;
  }

  void launch_copy(const CopyList& list, unsigned sms) override {
    constexpr unsigned kLeastEntriesPerBlock = 4;
    const unsigned blocks = std::clamp(list.count / kLeastEntriesPerBlock, 1U, sms);
    std::array<void*, 1> arguments{const_cast<CopyList*>(&list)};
    const ContextScope scope(context_);
    check_cuda(
        cuda().cuLaunchKernel(kernel_, blocks, 1, 1, kCopyKernelThreads, 1, 1, 0, stream_, arguments.data(), nullptr),
        "launch the copy kernel");
  }

  void copy_with_engine(uint64_t destination, uint64_t source, uint64_t length) override {
    const ContextScope scope(context_);
    check_cuda(cuda().cuMemcpyAsync(destination, source, length, stream_), "start a copy engine");
  }

  std::unique_ptr<GpuEvent> mark() override { return std::make_unique<CudaEvent>(context_, stream_); }

  void enable_access(Gpu& owner, uint64_t address) override {
    enable_vram_access(context_, device_, static_cast<CudaGpu&>(owner).context_, address);
  }

  bool reaches(uint64_t address) const override { return kernels_reach(context_, address); }

  VramAllocation allocation_at(uint64_t address) override {
    // The id first: if the memory is replaced in between, the result is then seen to be out of date.
    VramAllocation allocation{.id = vram_allocation_id(address)};
    const ContextScope scope(context_);
    const MaybeError failure = error_from([&] {
      const AddressRange range = range_at(address);
      allocation.begin = range.begin;
      allocation.end = range.end;
    });
    // A freed address can be given to pinned DRAM, such as our own staging blocks, or to another GPU.
    const PointerFacts facts = inspect(address);
    const bool is_own_vram = facts.memory_type != CU_MEMORYTYPE_HOST && facts.ordinal == device_;
    if (failure || allocation.id == 0 || !is_own_vram) {
      fail(ErrorCode::Stale, "the registered VRAM at {:#x} has been unmapped or freed", address);
    }
    return allocation;
  }

  ExportedMemory export_memory(uint64_t address, uint64_t length, uint64_t from, HandleForms forms) override {
    const ContextScope scope(context_);
    return export_vram(address, length, from, forms);
  }

  std::unique_ptr<ImportedMemory> import_memory(const ExportedMemory& first_step) override {
    const ContextScope scope(context_);
    return import_vram(context_, device_, first_step);
  }

  std::unique_ptr<ImportedMemory> allocate_shareable(uint64_t length) override {
    const ContextScope scope(context_);
    return allocate_chunk(context_, device_, length);
  }

  std::unique_ptr<ImportedMemory> allocate_for_nic(uint64_t length) override {
    const ContextScope scope(context_);
    return allocate_nic_chunk(context_, device_, length);
  }

  std::unique_ptr<GpuLauncher> make_launcher() override { return make_cuda_launcher(context_, device_); }

 private:
  CUdevice device_ = 0;
  GpuUuid uuid_{};
  int sm_count_ = 0;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  CUfunction kernel_ = nullptr;
  std::atomic<bool> has_callback_thread_{false};
};

struct OpenGpus {
  std::mutex mutex;
  std::map<int, CudaGpu> by_ordinal;
};

OpenGpus& open_gpus() { return per_process<OpenGpus>(); }

CudaGpu& open_gpu(int ordinal) {
  const std::lock_guard lock(open_gpus().mutex);
  return open_gpus().by_ordinal.try_emplace(ordinal, ordinal).first->second;
}

}  // namespace

GpuPlacement locate_on_gpu(uint64_t address, uint64_t length) {
  if (loaded_driver() == nullptr) return {};
  const PointerFacts first = inspect(address);
  if (first.memory_type == 0) return {};
  CudaGpu& gpu = open_gpu(first.ordinal);
  const ContextScope scope(gpu.context());
  const bool in_our_context = first.context == nullptr || first.context == gpu.context();
  if (first.memory_type == CU_MEMORYTYPE_HOST) {
    const PointerFacts facts = inspect(address);  // The device address needs a current context.
    const bool all_pinned = address + length <= facts.range_begin + facts.range_size;
    return {in_our_context && all_pinned && facts.device_address == address ? &gpu : nullptr, false};
  }
  if (!in_our_context) {
    fail(ErrorCode::InvalidArgument, "the VRAM at {:#x} belongs to a CUDA context other than the primary one", address);
  }
  for (uint64_t at = address; at < address + length; at = range_at(at).end) {
    const PointerFacts facts = inspect(at);
    if (facts.memory_type != first.memory_type || facts.ordinal != first.ordinal) {
      fail(ErrorCode::InvalidArgument, "the {} bytes at {:#x} reach past their GPU's allocated VRAM at {:#x}", length,
           address, at);
    }
  }
  return {&gpu, true};
}

uint64_t vram_allocation_id(uint64_t address) {
  unsigned long long id = 0;
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  void* result = &id;
  return cuda().cuPointerGetAttributes(1, &attribute, &result, address) == CUDA_SUCCESS ? id : 0;
}

std::optional<int> default_gpu() {
  if (!start_driver()) return std::nullopt;
  CUdevice device = 0;
  return cuda().cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
}

Gpu& start_gpu(int ordinal) {
  if (!start_driver()) fail(ErrorCode::Gpu, "cannot use GPU {}: there is no CUDA driver, or no GPU", ordinal);
  int count = 0;
  check_cuda(cuda().cuDeviceGetCount(&count), "count the GPUs");
  if (ordinal < 0 || ordinal >= count) fail(ErrorCode::InvalidArgument, "there is no GPU {} among {}", ordinal, count);
  return open_gpu(ordinal);
}

Gpu* find_gpu(const GpuUuid& uuid) {
  const std::lock_guard lock(open_gpus().mutex);
  for (auto& entry : open_gpus().by_ordinal) {
    if (entry.second.uuid() == uuid) return &entry.second;
  }
  return nullptr;
}

std::unique_ptr<GpuEvent> mark_application_stream(uintptr_t stream, Gpu* fallback) {
  if (loaded_driver() == nullptr) {
    fail(ErrorCode::InvalidArgument, "cannot wait for a CUDA stream: this process has not loaded CUDA");
  }
  auto* handle = reinterpret_cast<CUstream>(stream);
  CUcontext context = nullptr;
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    cuda().cuCtxGetCurrent(&context);
    if (context == nullptr && fallback != nullptr) context = static_cast<CudaGpu*>(fallback)->context();
    if (context == nullptr) fail(ErrorCode::InvalidArgument, "this thread has no GPU whose default stream to wait for");
  } else {
    check_cuda(cuda().cuStreamGetCtx(handle, &context), "find the stream's GPU");
  }
  const ContextScope scope(context);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  check_cuda(cuda().cuStreamIsCapturing(handle, &capture), "inspect the stream");
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    fail(ErrorCode::InvalidArgument, "a transfer cannot wait for a stream that is being captured into a graph");
  }
  return std::make_unique<CudaEvent>(context, handle);
}

bool has_loaded_cuda() { return loaded_driver() != nullptr; }

bool built_with_cuda() { return true; }

}  // namespace tensorferry::detail
