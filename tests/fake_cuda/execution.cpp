// A libcuda.so.1 for machines without a GPU, so that the library's logic for VRAM is tested there too. It shows
// nothing about the copy kernel, the real driver or speed. This file has its two devices, streams, events and graphs.
#include <cuda.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "access.h"
#include "controls.h"
#include "memory.h"
#include "platform/copy_entry.h"
#include "simt.h"

struct CUgraph_st {
  static inline std::atomic<uint64_t> made = 0;
  const uint64_t id = ++made;
  std::vector<std::function<void()>> tasks;
};

// Runs its work later, on a thread of its own, as a real stream would. Never destroyed.
struct CUstream_st {
  explicit CUstream_st(CUcontext owner) : context(owner) {
    std::thread([this] { work(); }).detach();
  }

  CUresult add(std::function<void()> task) {
    const std::lock_guard lock(mutex);
    if (capture) {
      capture->tasks.push_back(std::move(task));
      return CUDA_SUCCESS;
    }
    tasks.push_back(std::move(task));
    changed.notify_all();
    return CUDA_SUCCESS;
  }

  void work() {
    for (std::unique_lock lock(mutex);; tasks.pop_front(), changed.notify_all()) {
      changed.wait(lock, [this] { return !tasks.empty(); });
      const std::function<void()> task = std::move(tasks.front());
      lock.unlock();
      task();
      lock.lock();
    }
  }

  CUcontext context;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  int device;
  std::shared_ptr<std::atomic<bool>> reached = {};
};

namespace {

std::array<CUctx_st, fake_cuda::kDevices> contexts{{{0}, {1}}};
thread_local std::vector<CUcontext> context_stack;
std::atomic<CUresult> sticky_error{CUDA_SUCCESS};
std::atomic<uint64_t> launches{0};
std::atomic<uint64_t> host_nodes_run{0};
std::atomic<uint64_t> early_starts_allowed{0};
std::atomic<uint64_t> swaps{0};
std::atomic<uint64_t> vector_loads{0};
std::atomic<uint64_t> row_prefetches{0};
std::atomic<unsigned> latest_blocks{0};
std::atomic<const char*> latest_kernel{""};
std::atomic<bool> latest_starts_early{false};
std::atomic<bool> launches_are_held{false};
std::atomic<bool> blocks_take_turns{false};
std::atomic<uint64_t> launch_delay_microseconds{0};

template <int kDevice>
CUstream_st& default_stream() {
  static auto* const stream = new CUstream_st(&contexts[kDevice]);
  return *stream;
}

CUstream_st& resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return *stream;
  return fake_cuda::current_device() == 1 ? default_stream<1>() : default_stream<0>();
}

template <class Value>
CUresult give(Value* result, std::type_identity_t<Value> value) {
  *result = value;
  return CUDA_SUCCESS;
}

void copy_or_fault(int device, uint64_t destination, uint64_t source, uint64_t length, bool reaches_pageable) {
  if (!fake_cuda::copy_on_device(device, destination, source, length, reaches_pageable)) {
    sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
  }
}

CUresult launch(CUstream_st& stream, std::function<void()> kernel) {
  if (fake_cuda::current_device() != stream.context->device) return CUDA_ERROR_INVALID_HANDLE;
  ++launches;
  return stream.add([kernel = std::move(kernel)] {
    launches_are_held.wait(true);
    std::this_thread::sleep_for(std::chrono::microseconds(launch_delay_microseconds));
    kernel();
  });
}

}  // namespace

uint64_t fake_cuda_launches() { return launches; }
uint64_t fake_cuda_host_nodes_run() { return host_nodes_run; }
const char* fake_cuda_latest_kernel() { return latest_kernel; }
unsigned fake_cuda_latest_blocks() { return latest_blocks; }
bool fake_cuda_latest_starts_early() { return latest_starts_early; }
uint64_t fake_cuda_early_starts_allowed() { return early_starts_allowed; }
void fake_cuda::allow_early_start() { ++early_starts_allowed; }
uint64_t fake_cuda_swaps() { return swaps; }
void fake_cuda::count_swap() { ++swaps; }
uint64_t fake_cuda_vector_loads() { return vector_loads; }
void fake_cuda::count_vector_load() { vector_loads.fetch_add(1, std::memory_order_relaxed); }
uint64_t fake_cuda_row_prefetches() { return row_prefetches; }
void fake_cuda::count_row_prefetch() { ++row_prefetches; }
void fake_cuda_run_blocks_side_by_side(bool yes) { blocks_take_turns = yes; }
void fake_cuda_delay_launches(uint64_t microseconds) { launch_delay_microseconds = microseconds; }

void fake_cuda_hold_launches(bool hold) {
  launches_are_held = hold;
  launches_are_held.notify_all();
}

int fake_cuda::current_device() { return context_stack.empty() ? -1 : context_stack.back()->device; }

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return give(count, contexts.size()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return give(uuid, {{static_cast<char>('A' + device)}}); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return give(context, &contexts.at(device)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute != CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) return give(value, 32);
  const char* setting = std::getenv("FAKE_CUDA_DMA_BUF");
  return give(value, setting != nullptr && std::string_view(setting) == "0" ? 0 : 1);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  return std::snprintf(name, size, "Fake GPU") > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  switch (error) {
    case CUDA_ERROR_ILLEGAL_ADDRESS:
      return give(name, "CUDA_ERROR_ILLEGAL_ADDRESS");
    case CUDA_ERROR_INVALID_DEVICE:
      return give(name, "CUDA_ERROR_INVALID_DEVICE");
    case CUDA_ERROR_INVALID_HANDLE:
      return give(name, "CUDA_ERROR_INVALID_HANDLE");
    case CUDA_ERROR_NOT_SUPPORTED:
      return give(name, "CUDA_ERROR_NOT_SUPPORTED");
    case CUDA_ERROR_PEER_ACCESS_UNSUPPORTED:
      return give(name, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED");
    default:
      return give(name, "CUDA_ERROR_INVALID_VALUE");
  }
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, context_stack.empty() ? nullptr : context_stack.back());
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) { return give(lowest, *highest = 0); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) { return give(module, nullptr); }

// A function is its name, which the library keeps in static memory.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return give(function, reinterpret_cast<CUfunction>(const_cast<char*>(name)));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION) return give(value, 90);
  return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? fake_cuda::kMostThreads : 0);
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int /*value*/) { return CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice* device) {
  return context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : give(device, fake_cuda::current_device());
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned /*flags*/, int /*priority*/) {
  return context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : give(stream, new CUstream_st(context_stack.back()));
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) { return give(context, resolve(stream).context); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, resolve(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                              CUgraph* graph, const CUgraphNode** /*dependencies*/, size_t* /*count*/) {
  const auto& capture = resolve(stream).capture;
  if (capture && id != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = capture.get();
  return cuStreamIsCapturing(stream, status);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  stream->capture = std::make_unique<CUgraph_st>();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) { return give(graph, stream->capture.release()); }

// Only for a node without dependencies.
CUresult cuGraphAddHostNode(CUgraphNode* /*node*/, CUgraph graph, const CUgraphNode* /*dependencies*/, size_t count,
                            const CUDA_HOST_NODE_PARAMS* parameters) {
  if (graph == nullptr || count != 0) return CUDA_ERROR_INVALID_VALUE;
  graph->tasks.emplace(graph->tasks.begin(), [call = *parameters] {
    call.fn(call.userData);
    ++host_nodes_run;
  });
  return CUDA_SUCCESS;
}

// A graph needs no instantiation here.
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  for (const auto& task : reinterpret_cast<CUgraph>(graph)->tasks) stream->add(task);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  CUstream_st& stream = resolve(handle);
  std::unique_lock lock(stream.mutex);
  stream.changed.wait(lock, [&] { return stream.tasks.empty(); });
  return sticky_error;
}

// As in the real driver, the first one fails if no thread can be started.
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* argument, unsigned /*flags*/) {
  static std::atomic<bool> has_thread{false};
  try {
    if (!has_thread) std::thread([] {}).join();
  } catch (const std::system_error&) {
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  has_thread = true;
  return resolve(stream).add([=] { callback(stream, CUDA_SUCCESS, argument); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr pinned_word, cuuint32_t least, unsigned /*flags*/) {
  return resolve(stream).add([=] {
    const std::atomic_ref word(*reinterpret_cast<uint32_t*>(pinned_word));
    while (word < least) std::this_thread::sleep_for(std::chrono::microseconds(100));
  });
}

CUresult cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t length, CUstream stream) {
  const int device = resolve(stream).context->device;
  return resolve(stream).add([=] { copy_or_fault(device, destination, source, length, true); });
}

// The MoE kernels. Like a GPU with 99 KiB of shared memory, it has none to add to their static 48 KiB at most.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** /*extra*/) {
  const auto kernel = fake_cuda::bind_kernel(reinterpret_cast<const char*>(function), arguments[0]);
  const unsigned blocks = config->gridDimX;
  const unsigned threads = config->blockDimX;
  if (!kernel || blocks == 0 || threads > fake_cuda::kMostThreads || config->sharedMemBytes > (99 - 48) * 1024) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  latest_kernel = reinterpret_cast<const char*>(function);
  latest_blocks = blocks;
  latest_starts_early =
      config->numAttrs > 0 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  return launch(resolve(config->hStream), [=] { fake_cuda::run_grid(blocks, threads, kernel, blocks_take_turns); });
}

// The copy kernel.
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void** arguments, void** /*extra*/) {
  const int device = stream->context->device;
  return launch(*stream, [device, list = *static_cast<const tensorferry::detail::CopyList*>(arguments[0])] {
    for (uint32_t i = 0; i < list.count; ++i)
      copy_or_fault(device, list[i].destination(), list[i].source(), list[i].length(), false);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return give(event, new CUevent_st{fake_cuda::current_device()});
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (event->device != resolve(stream).context->device) return CUDA_ERROR_INVALID_HANDLE;
  event->reached = std::make_shared<std::atomic<bool>>();
  return resolve(stream).add([reached = event->reached] {
    *reached = true;
    reached->notify_all();
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return resolve(stream).add([reached = event->reached] { reached->wait(false); });
}

CUresult cuEventSynchronize(CUevent event) {
  event->reached->wait(false);
  return sticky_error;
}

CUresult cuEventQuery(CUevent event) { return *event->reached ? sticky_error.load() : CUDA_ERROR_NOT_READY; }
