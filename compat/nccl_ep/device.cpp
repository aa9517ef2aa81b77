#include "device.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "status.h"

// Embedded by a build with CUDA, and otherwise null.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] const unsigned char tensorferry_touch_up_image[];

namespace tensorferry::nccl_ep {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kMostBlocks = 32;

// CUlaunchConfig.
struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  cudaStream_t stream;
  void* attributes = nullptr;
  unsigned attribute_count = 0;
};

void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = driver == nullptr ? nullptr : dlsym(driver, name);
  if (function == nullptr) throw Failure(ncclUnhandledCudaError, std::string("there is no CUDA driver with ") + name);
  return function;
}

// The arguments must have the very sizes of the function's parameters.
struct DriverCall {
  const char* name;
  void* function = driver_function(name);

  template <class... Arguments>
  int status_of(Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (const int error = status_of(arguments...)) {
      throw Failure(ncclUnhandledCudaError, std::string(name) + " failed with CUDA error " + std::to_string(error));
    }
  }
};

struct Driver {
  DriverCall init{"cuInit"}, retain_context{"cuDevicePrimaryCtxRetain"}, push_context{"cuCtxPushCurrent_v2"},
      pop_context{"cuCtxPopCurrent_v2"}, load_module{"cuModuleLoadData"}, find_kernel{"cuModuleGetFunction"},
      launch{"cuLaunchKernelEx"}, allocate{"cuMemAlloc_v2"}, release{"cuMemFree_v2"}, copy{"cuMemcpyAsync"},
      synchronize{"cuStreamSynchronize"}, is_capturing{"cuStreamIsCapturing"}, inspect{"cuPointerGetAttributes"};
};

const Driver& driver() {
  static const Driver calls;
  return calls;
}

// Never unloaded: that synchronises the device, and a captured graph may still name the kernel.
void* kernel_in(void* context) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<void*, void*>;
  const std::lock_guard lock(mutex);
  void*& kernel = kernels[context];
  if (kernel != nullptr) return kernel;
  void* module = nullptr;
  driver().load_module(&module, &tensorferry_touch_up_image[0]);
  driver().find_kernel(&kernel, module, "tensorferry_touch_up");
  return kernel;
}

}  // namespace

Device::Scope::Scope(const Device& device) { driver().push_context(device.context_); }

Device::Scope::~Scope() {
  void* context = nullptr;
  driver().pop_context.status_of(&context);
}

Device::Device(int ordinal, unsigned sm_budget)
    : ordinal_(ordinal), most_blocks_(sm_budget == 0 ? kMostBlocks : std::min(sm_budget, kMostBlocks)) {
  if (tensorferry_touch_up_image == nullptr) refuse_usage("this TensorFerry was built without GPU support");
  driver().init(0U);
  driver().retain_context(&context_, ordinal);
  const Scope scope(*this);
  kernel_ = kernel_in(context_);
}

std::shared_ptr<void> Device::allocate(size_t bytes, const ncclEpAllocConfig_t& allocator) const {
  const Scope scope(*this);
  void* memory = nullptr;
  if (allocator.alloc_fn == nullptr) {
    driver().allocate(&memory, bytes);
    return {memory, [](void* unused) { driver().release.status_of(unused); }};
  }
  if (allocator.alloc_fn(&memory, bytes, allocator.context) != cudaSuccess || memory == nullptr) {
    throw Failure(ncclUnhandledCudaError, "alloc_fn did not give " + std::to_string(bytes) + " bytes");
  }
  return {memory, [allocator](void* unused) { allocator.free_fn(unused, allocator.context); }};
}

void Device::copy(void* destination, const void* source, size_t bytes, cudaStream_t stream) const {
  const Scope scope(*this);
  if (bytes != 0) driver().copy(destination, source, bytes, stream);
}

void Device::synchronize(cudaStream_t stream) const {
  const Scope scope(*this);
  driver().synchronize(stream);
}

bool Device::is_capturing(cudaStream_t stream) const {
  const Scope scope(*this);
  int status = 0;
  driver().is_capturing(stream, &status);
  return status != 0;
}

bool Device::reaches(int ordinal, const void* address) {
  constexpr std::array kTypeAndOrdinal{2, 9};  // Of CUpointer_attribute.
  constexpr int kPinned = 1;
  int type = 0, owner = 0;
  std::array<void*, 2> results{&type, &owner};
  driver().inspect.status_of(2U, kTypeAndOrdinal.data(), results.data(), address);
  return type == kPinned || (type != 0 && owner == ordinal);
}

void Device::run(const TouchUp& work, cudaStream_t stream) const {
  const bool moves_rows = work.padded_rows.data != nullptr || work.scale_columns != nullptr;
  const unsigned blocks = moves_rows ? most_blocks_ : std::min<uint64_t>(work.id_count / kThreads + 1, most_blocks_);
  const LaunchConfig config{{blocks, 1, 1}, {kThreads, 1, 1}, 0, stream};
  const void* argument = &work;
  const Scope scope(*this);
  driver().launch(&config, kernel_, &argument, static_cast<void**>(nullptr));
}

}  // namespace tensorferry::nccl_ep
