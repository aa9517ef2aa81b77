// Runs a list of steps on a device link, partly by NIXL's calls. tests/python/device_links.py has the same layout.
#include "nixl_device.cuh"

namespace link_test {

namespace device = tensorferry::device;

enum class Kind : uint64_t { Put, PutAndPoll, Add, Signal, Wait, Flush, Pointer, PutFromAddress };

struct Step {
  Kind kind;
  nixl_gpu_level_t level;
  uint64_t window;
  uint64_t offset;
  uint64_t operand;  // An offset in the local view's first entry, an address, or for a word its value.
  uint64_t length;
  uint64_t repeats;
  int64_t result;  // Of the last repeat.
};

struct Program {
  nixlMemViewH local;
  nixlMemViewH remote;
  Step* steps;
  uint64_t count;
};

template <nixl_gpu_level_t kLevel>
__device__ int64_t run(const Program& program, const Step& step) {
  device::Link& link = *static_cast<device::Link*>(program.remote);
  const nixlMemViewElem source{program.local, 0, step.operand};
  const nixlMemViewElem target{program.remote, step.window, step.offset};
  const auto* own = static_cast<const unsigned char*>(nixlGetPtr(program.local, 0));
  nixlGpuXferStatusH status{};
  nixl_status_t result = NIXL_IN_PROG;
  switch (step.kind) {
    case Kind::Put:
      return nixlPut<kLevel>(source, target, step.length);
    case Kind::PutAndPoll:
      result = nixlPut<kLevel>(source, target, step.length, 0, nixl_gpu_flags::defer, &status);
      for (; result == NIXL_IN_PROG; __nanosleep(100)) result = nixlGpuGetXferStatus<kLevel>(status);
      return result;
    case Kind::Add:
      return nixlAtomicAdd<kLevel>(step.operand, target);
    case Kind::Signal:
      return static_cast<int64_t>(device::signal(link, step.window, step.offset, step.operand));
    case Kind::Wait:
      return static_cast<int64_t>(
          device::wait(link, step.window, reinterpret_cast<const uint64_t*>(own + step.offset), step.operand));
    case Kind::Flush:
      return static_cast<int64_t>(device::flush(link, step.window));
    case Kind::Pointer:
      return reinterpret_cast<int64_t>(nixlGetPtr(program.remote, step.window));
    default:
      return static_cast<int64_t>(
          device::put(link, step.window, step.offset, reinterpret_cast<const void*>(step.operand), step.length));
  }
}

}  // namespace link_test

// For one block of 64 threads.
extern "C" __global__ void test_device_link(const link_test::Program program) {
  using Level = nixl_gpu_level_t;
  for (uint64_t i = 0; i < program.count; ++i) {
    const link_test::Step step = program.steps[i];
    int64_t result = 0;
    for (uint64_t repeat = 0; repeat < step.repeats; ++repeat) {
      if (step.level == Level::BLOCK) result = link_test::run<Level::BLOCK>(program, step);
      if (step.level == Level::WARP && threadIdx.x < 32) result = link_test::run<Level::WARP>(program, step);
      if (step.level == Level::THREAD && threadIdx.x == 0) result = link_test::run<Level::THREAD>(program, step);
    }
    __syncthreads();
    if (threadIdx.x == 0) program.steps[i].result = result;
  }
}
