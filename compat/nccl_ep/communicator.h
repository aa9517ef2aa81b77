#pragma once

#include <cstdint>

#include "nccl_ep.h"

namespace tensorferry::nccl_ep {

// The caller's communicator. It is used through the NCCL that the process has loaded, which is the one that made it.
class Communicator {
 public:
  explicit Communicator(ncclComm_t comm);

  uint32_t rank() const { return rank_; }
  uint32_t ranks() const { return ranks_; }
  int device() const { return device_; }

  void all_gather(const void* mine, void* all, size_t bytes, cudaStream_t stream) const;
  void* address_of(ncclWindow_t window) const;

 private:
  ncclComm_t comm_;
  int rank_ = 0, ranks_ = 0, device_ = 0;
};

}  // namespace tensorferry::nccl_ep
