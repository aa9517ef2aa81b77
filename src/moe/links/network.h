#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>

#include "moe/backend.h"
#include "moe/links/channel.h"
#include "rdma/write_queue.h"

namespace tensorferry::detail::moe {

// Reaches peers by one-sided RDMA writes. A link's inbox and outbox are both in device memory. The phases write a
// message into the outbox, and store its length and its flag in a doorbell in host memory. The NIC's thread then writes
// the message, and after it the flag, straight into the peer's inbox. The peer's host takes no part.
class Network {
 public:
  class Channel;

  // `gpu` is null on the CPU.
  Network(const Config& config, const Group& group, Backend& backend, Gpu* gpu, const Log& log);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  // The libraries that are worth trying, best first.
  static std::vector<const RdmaLibrary*> libraries_for(const Config& config);

  // For one thread at a time.
  std::unique_ptr<Channel> open(const RdmaLibrary& library, uint32_t peer);

  // From any thread: ends the threads' naps, for a caller who knows that work is coming.
  void wake();
  // If the stream is in a graph capture, makes each replay do so. For one thread at a time.
  void wake_at_each_replay(Stream stream);

 private:
  // The registrations end first.
  struct Boxes {
    std::unique_ptr<Buffer> memory;  // The inbox, and then the outbox.
    rdma::Registration inbox_registration;
    rdma::Registration outbox_registration;
    std::shared_ptr<WriteQueue> queue;
  };

  void free_unused(Seconds timeout);

  const Config& config_;
  const Group& group_;
  Backend& backend_;
  Gpu* const gpu_;
  const Log& log_;
  // Of channels that have ended while the NIC read their outboxes. They must outlast the NICs.
  std::list<Boxes> unused_;
  std::map<const RdmaLibrary*, WriteNics> nics_;
  std::mutex mutex_;
  std::set<WriteNic*> nics_with_links_;  // Now or earlier. Not those whose every trial failed.
  std::optional<uint64_t> latest_capture_;
};

// One network link. Its first four calls are steps of the handshake, each with what the peer's previous step gave.
class Network::Channel final : public moe::Channel {
 public:
  Channel(Network& network, WriteNic& nic, uint32_t peer);
  ~Channel() override { release(); }

  const std::string& connection_info() const { return connection_info_; }
  std::string count_endpoints(std::string_view connection_info);
  // Starts a trial write. Without `needs_rdma`, a library that writes in software will do.
  void connect(std::string_view endpoint_count, bool needs_rdma);
  // Does not wait. Throws if the trial has failed.
  bool has_reached_peer() const;

  // The link lasts as long as this TCP connection, which it also ends if a write fails. That tells both ranks' phases.
  void start(const UniqueFd& liveness_socket);

  std::byte* inbox() const override { return boxes_.front().memory->data(); }
  std::byte* outbox() const override { return inbox() + network_.group_.inbox_bytes(); }
  CloseState close_state() const override;

 private:
  class Doorbell;

  WriteQueue& queue() const { return *boxes_.front().queue; }
  InboxHeader& doorbell_words() const { return network_.group_.report->doorbells[peer_]; }
  void on_failure(const Error& failure) const;
  void release();

  Network& network_;
  WriteNic& nic_;
  const uint32_t peer_;
  std::list<Boxes> boxes_{1};  // So that it moves to `unused_` without an allocation.
  std::string connection_info_;
  std::string peers_address_;
  std::string peers_key_;
  uint64_t peers_inbox_ = 0;
  bool peer_has_vram_ = false;
  TimePoint trial_ends_at_;

  // These belong to the NIC's loop.
  std::shared_ptr<Doorbell> doorbell_;
  UniqueFd liveness_socket_;
  Loop::Subscription hang_up_;
  Loop::Subscription attention_;
};

}  // namespace tensorferry::detail::moe
