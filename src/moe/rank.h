#pragma once

#include <mutex>

#include "base/clock.h"
#include "moe/expert_placement.h"
#include "moe/fault_reporter.h"
#include "moe/links/handshake.h"
#include "moe/sequencer.h"
#include "moe/waiting.h"

namespace tensorferry::detail::moe {

using tensorferry::moe::RankReport;

// Checks the options, and gives the Group that they describe, without its pointers.
Group group_for(const ExchangeOptions& options);
uint64_t buffer_bytes(const ExchangeOptions& options);
std::string name_of(const ExchangeOptions& options);

// What is behind an Exchange: its memory, its links and its locks. Links are made and ended in membership.cpp.
class Rank {
 public:
  explicit Rank(const ExchangeOptions& options);
  ~Rank();

  int device() const { return device_; }
  bool is_forked() const { return fork_count() != forks_; }

  void connect(std::span<const uint32_t> ranks, Stream stream, bool active, Seconds timeout);
  void disconnect(std::span<const uint32_t> ranks, Stream stream);
  void set_masked(std::span<const uint32_t> ranks, bool masked, Stream stream);
  void set_timeout(Seconds timeout, Stream stream);
  void read_mask(int32_t* mask, Stream stream);
  std::shared_ptr<void> send_buffer(uint64_t bytes, Stream stream);
  void summarize(const Summary& summary, Stream stream);
  std::vector<RankReport> ranks();
  void check();
  void close();

  // Calls `action(sequencer)` while no other call runs.
  template <class Action>
  auto exclusively(Action action) {
    const Call call(*this, call_mutex_);
    reporter_.poll();
    return action(sequencer_);
  }

  // These are for such an action. With rounds, send() sends the first message and receive() does all the rest.
  ExpertPlacement& placement() { return placement_; }
  void send(const std::shared_ptr<Operation>& operation, Stream stream);
  void receive(Operation& operation, const Dispatch& phase, Stream stream);
  void receive(Operation& operation, const Combine& phase, Stream stream);
  // In place of send() and receive(), if they give true.
  bool run_as_one(const std::shared_ptr<Operation>& operation, const Dispatch& receive_phase, Stream stream);
  bool run_as_one(const std::shared_ptr<Operation>& operation, const Combine& receive_phase, Stream stream);

 private:
  // Holds one of the two mutexes of an open exchange.
  class Call {
   public:
    Call(Rank& rank, CallMutex& mutex);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    Rank& rank_;
    std::unique_lock<CallMutex> lock_;
  };

  // A link that has ended here, while its channel may still be forwarding what was sent on it.
  struct EndedLink {
    LinkMemory memory;
    TimePoint deliver_by;
    TimePoint answer_by;
  };

  void require_open() const;
  RankSet peers_among(std::span<const uint32_t> ranks) const;
  void require_eager(Stream stream, const char* call) const;
  void run(const Command& command, Stream stream);
  template <class Kind>
  void finish(Operation& operation, const Kind& send_phase, const Kind& receive_phase, Stream stream);
  template <class Kind>
  bool run_whole(const Operation& operation, WholeCall<Kind> call, Stream stream);
  void wake_forwarders();

  std::unique_ptr<ShareableBuffer> new_inbox();
  std::unique_ptr<ShareableBuffer> take_inbox(uint32_t peer);
  Network& network();
  Proxy& proxy();
  void install(uint32_t peer, LinkMemory memory, bool active, Stream stream);
  MaybeError run_handshakes(const RankSet& peers, Stream stream, bool active, TimePoint deadline);
  void remove(const RankSet& peers, Stream stream);
  void end_links(const RankSet& peers, Stream stream);
  void release_ended_links(TimePoint deadline = TimePoint::max());
  void reserve_inboxes();

  const ExchangeOptions options_;
  const uint64_t forks_ = fork_count();
  Group group_;
  const int device_;
  const Log log_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Buffer> report_;
  std::unique_ptr<Buffer> own_memory_;  // The control block, and the inbox for this rank's own tokens.
  FaultReporter reporter_{group_, log_};
  SendBuffers send_buffers_{group_, options_.config, *backend_};
  Sequencer sequencer_{group_, *backend_, send_buffers_};
  ExpertPlacement placement_{group_, options_.shape.experts_per_rank, *backend_, sequencer_, reporter_};

  // In the order they are taken. Calls go on while a connect waits for its peers.
  CallMutex membership_mutex_;
  CallMutex call_mutex_;
  std::mutex reports_mutex_;

  std::atomic<bool> closed_{false};
  std::atomic<bool> close_is_due_{false};  // A signal handler asked for it within another call.
  bool has_left_ = false;
  MaybeError failure_to_leave_;
  std::atomic<Seconds> timeout_{options_.timeout};
  uint32_t generations_ = 1;
  HostHeartbeat heartbeat_;
  std::unique_ptr<PeerMonitor> monitor_;
  std::optional<NvlinkMembership> nvlink_;
  std::unique_ptr<Network> network_;
  std::atomic<Network*> running_network_{nullptr};
  std::unique_ptr<Proxy> proxy_;
  std::atomic<Proxy*> running_proxy_{nullptr};
  // Made in advance, so that a rank can still join when the application has taken the rest of the memory.
  std::vector<std::unique_ptr<ShareableBuffer>> spare_inboxes_;
  std::vector<std::optional<LinkMemory>> links_;
  std::vector<std::optional<EndedLink>> ended_links_;
  std::shared_ptr<void> metrics_;
};

}  // namespace tensorferry::detail::moe
