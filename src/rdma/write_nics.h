#pragma once

#include <memory>
#include <vector>

#include "rdma/worker.h"

namespace tensorferry::detail {

// A NIC for device links or MoE network links: a thread that watches their doorbells and posts their writes. It makes
// no CUDA call that could queue behind a kernel, since that kernel may be waiting for those writes.
class WriteNic {
 public:
  WriteNic(RdmaNic nic, const RdmaLibrary& library, Gpu* gpu, const Log& log, Clock::duration idle_nap);
  WriteNic(const WriteNic&) = delete;
  WriteNic& operator=(const WriteNic&) = delete;
  // After its queues have been closed. Their operations end here at the latest.
  ~WriteNic() { loop.stop(); }

  // From any thread. Throws unless the NIC itself reaches VRAM. Dropping the result makes its key useless.
  rdma::Registration register_memory(uint64_t address, uint64_t length, bool is_vram) const;

  // From any thread: ends the thread's nap, for a caller who knows that work is coming.
  void wake();

  const RdmaLibrary& library;
  Gpu* const gpu;  // Null for links without VRAM.
  Loop loop;
  const std::shared_ptr<RdmaWorker> worker;
};

// A library's NICs that are nearest to one GPU. One thread at a time, and not that of a loop: each call may take a
// second.
class WriteNics {
 public:
  // How many of the NICs the owner will choose. With all, idle threads nap longer, so that CPU time does not add up.
  enum class Use : uint8_t { One, All };

  WriteNics(const Config& config, const RdmaLibrary& library, Gpu* gpu, const Log& log, Use use = Use::One);

  // Any number chooses one. Two ends with as many NICs pair them in order if they give the same number.
  WriteNic& choose(uint64_t number);

 private:
  const RdmaLibrary& library_;
  Gpu* const gpu_;
  const Log& log_;
  const std::vector<RdmaNic> nics_;
  const Clock::duration idle_nap_;
  std::vector<std::unique_ptr<WriteNic>> running_;  // Null until it is chosen.
};

}  // namespace tensorferry::detail
