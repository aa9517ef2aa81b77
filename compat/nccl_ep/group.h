#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "meeting.h"
#include "status.h"
#include "tensorferry/error.h"
#include "tensorferry/moe/exchange.h"

namespace tensorferry::nccl_ep {

inline moe::Stream as_number(cudaStream_t stream) { return reinterpret_cast<moe::Stream>(stream); }

// An Exchange among the ranks of a communicator, with NCCL-EP's rules for lost ranks.
class Group {
 public:
  Group(ncclComm_t comm, const ncclEpGroupConfig_t* config);

  const ncclEpGroupConfig_t& config() const { return config_; }
  const Communicator& communicator() const { return communicator_; }
  const Device& device() const { return device_; }
  bool is_low_latency() const { return config_.algorithm == NCCL_EP_ALGO_LOW_LATENCY; }
  uint32_t most_top_k() const { return config_.num_topk != 0 ? config_.num_topk : moe::kMaxTopK; }

  // Its `hidden` is the least there is, since each call says how wide its rows are.
  moe::Shape shape(moe::Layout layout, uint32_t top_k) const;
  // Replaces the Exchange by a larger one if the shape needs that. All ranks then take part.
  void make_room_for(const moe::Shape& shape);

  // For the next operation. Without masks it throws for good once an earlier one has failed, where NCCL-EP would trap.
  moe::Exchange& exchange();
  // Keeps count of the operations that have sent but not received.
  void add_in_flight(int operations) { in_flight_ += operations; }

  void read_mask(int* mask, cudaStream_t stream);
  void set_mask(const int* mask, cudaStream_t stream);
  void readmit_all(cudaStream_t stream);
  bool has_lost_rank();
  void forget_lost_ranks();

  void close() { exchange_->close(); }

 private:
  void check_config() const;
  uint64_t message_bytes_for(const moe::Shape& shape) const;
  void start_exchange(const std::function<uint64_t()>& message_bytes);
  void connect(moe::Exchange& exchange, cudaStream_t stream) const;
  void require_masks() const;
  void note_lost_ranks();

  ncclEpGroupConfig_t config_;
  Communicator communicator_;
  Device device_;
  std::shared_ptr<Meeting> meeting_ = std::make_shared<Meeting>();
  std::unique_ptr<moe::Exchange> exchange_;
  uint64_t message_bytes_ = 0;
  std::atomic<int> in_flight_ = 0;

  std::mutex mutex_;  // For the rest, since a watchdog may ask for errors on another thread.
  std::optional<Error> failure_;
  uint64_t lost_ranks_ = 0;  // A bit for each.
  bool has_lost_rank_ = false;
};

}  // namespace tensorferry::nccl_ep
