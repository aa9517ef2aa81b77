#pragma once

#include <deque>
#include <map>

#include "rdma/write_nics.h"

namespace tensorferry::detail {

// One-sided writes to one peer, in the order that a device link promises:
//
//   - A signal, which stores or adds a 64-bit word, becomes visible after all earlier puts.
//   - Operations on the same bytes take effect in their order.
//
// The network gives no order, so the queue works in rounds. A round posts all that may land in any order, and ends when
// that is visible. For DRAM the peer's acknowledgement shows this. Bytes for VRAM may still be on their way over PCIe
// then, so the round also reads a few of them back: a read does not pass the writes before it.
//
// Lives in the NIC's loop, except where noted.
class WriteQueue : public std::enable_shared_from_this<WriteQueue> {
 public:
  struct Source {
    uint64_t address = 0;
    rdma::Registration registration;  // Held until the NIC has finished with the bytes.
    bool is_vram = false;
  };

  // Without `reads_signals_back`, a round that has only signals ends at the acknowledgement, which saves a round trip.
  // Those signals count as visible, but are sure to be only once a later put is. On any thread.
  explicit WriteQueue(WriteNic& nic, bool reads_signals_back = true);

  // Gives the address for the peer's connect(). `on_failure` is called once, unless close() comes first.
  std::string open(std::function<void(const Error&)> on_failure);
  // As RdmaWorker::connect().
  uint64_t connect(const std::string& peer_address, uint64_t made_by_peer);
  RdmaLanes lanes() const;
  // Gives the number of the peer's registration, for the operations.
  uint32_t add_target(std::string key, bool is_vram);

  // These only queue. The caller has checked the ranges, and that the words are aligned.
  void put(uint32_t target, uint64_t destination, Source source, uint64_t length);
  void store(uint32_t target, uint64_t destination, uint64_t value);
  void add(uint32_t target, uint64_t destination, uint64_t value);
  // Starts what is queued. The queue then goes on by itself.
  void post();

  uint64_t queued() const { return taken_ + waiting_.size(); }
  // So many of the first operations are visible at the peer.
  uint64_t visible() const { return visible_; }
  bool is_idle() const { return visible_ == queued(); }

  void close(const Error& reason);
  const MaybeError& failure() const { return failure_; }
  // From any thread, after close(): whether the NIC may still read a source.
  bool is_running() const { return is_running_; }

 private:
  static constexpr size_t kMostPuts = 1024;  // In a round, as the next.
  static constexpr size_t kMostWords = 511;

  struct Target {
    std::string key;
    uint32_t prepared_key;
    bool is_vram;
  };

  struct Operation {
    uint32_t target = 0;
    uint64_t destination = 0;
    uint64_t length = 0;  // 0 for a signal.
    Source source = {};
    uint64_t value = 0;
    bool adds = false;
  };

  using Signals = std::map<uint64_t, Operation>;  // By destination.

  bool take_signal(const Operation& signal, Signals& signals);
  void include(const Operation& operation, const Source& source, uint64_t length);
  void start_round();
  void read_back();
  void end_round(const MaybeError& failure);
  void fail_with(const Error& failure);

  WriteNic& nic_;
  const bool reads_signals_back_;
  // A whole page, which verbs may keep from a forked child. The values of a round's signals, and a word to read into.
  std::unique_ptr<uint64_t, void (*)(void*)> words_;
  rdma::Registration words_registration_;
  std::unique_ptr<rdma::Endpoint> endpoint_;
  std::function<void(const Error&)> on_failure_;
  MaybeError failure_;
  std::vector<Target> targets_;

  std::deque<Operation> waiting_;
  Signals next_signals_;  // Taken from `waiting_`, but they follow a put of the present round.
  uint64_t taken_ = 0;
  uint64_t visible_ = 0;

  // The present round.
  std::atomic<bool> is_running_{false};
  std::vector<rdma::Write> writes_;
  std::vector<rdma::Registration> sources_;
  uint64_t visible_after_round_ = 0;
  rdma::Read read_back_;  // Of no bytes unless the round writes to VRAM.
  uint32_t read_back_target_ = 0;
};

}  // namespace tensorferry::detail
