// What the library needs of CUDA besides the Exchange. The driver is found at run time, so nothing of CUDA's is linked.
#pragma once

#include <cstddef>
#include <memory>

#include "nccl_ep.h"
#include "touch_up.h"

namespace tensorferry::nccl_ep {

// Each thread has such a stream, which needs no making and no ending.
inline cudaStream_t stream_of_thread() { return reinterpret_cast<cudaStream_t>(2); }

// Its calls leave the thread's current context as it was.
class Device {
 public:
  // `sm_budget` bounds the kernel, unless it is 0.
  Device(int ordinal, unsigned sm_budget);

  int ordinal() const { return ordinal_; }

  std::shared_ptr<void> allocate(size_t bytes, const ncclEpAllocConfig_t& allocator = {}) const;
  void copy(void* destination, const void* source, size_t bytes, cudaStream_t stream) const;
  void synchronize(cudaStream_t stream) const;
  bool is_capturing(cudaStream_t stream) const;
  // True for the VRAM of that GPU and for pinned memory.
  static bool reaches(int ordinal, const void* address);
  void run(const TouchUp& work, cudaStream_t stream) const;

  // Makes the device current while it lasts.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };

 private:
  int ordinal_;
  unsigned most_blocks_;
  void* context_ = nullptr;
  void* kernel_ = nullptr;
};

}  // namespace tensorferry::nccl_ep
