#pragma once

#include <chrono>
#include <deque>
#include <list>

#include "domain.h"
#include "fragments.h"

namespace tensorferry::detail::libfabric {

class Connection;

// What the connections of a worker share.
struct Queues {
  size_t operations = 0;  // Messages and batches that have not ended.
  size_t abandoned = 0;
  std::vector<Connection*> wanting_to_post;
  std::deque<Arrival> arrivals;
  std::deque<std::function<void()>> callbacks;
};

// A message, or a batch of reads or of writes. It is posted in parts, as the provider has room.
struct Operation {
  Completion done;
  size_t parts = 0;
  size_t next_part = 0;
  size_t unfinished = 0;  // Of the posted parts.

  FragmentHeader header = {};
  SharedBytes bytes = {};

  std::span<const Read> reads = {};
  std::vector<void*> descriptors = {};
  std::vector<Key> keys = {};
  std::span<const Write> writes = {};
  size_t offset = 0;  // In the next read or write, if it is longer than the provider allows.
};

// One posted receive, send, read or write. Its address is the context of its completion.
struct Request {
  enum class Kind : uint8_t { Receive, Send, OneSided };

  fi_context2 for_provider{};
  Connection* connection = nullptr;
  Kind kind = Kind::OneSided;
  char* buffer = nullptr;
  std::list<Operation>::iterator operation = {};
};

// One rail, with an endpoint of its own. libfabric cannot end the traffic with one peer of a shared endpoint. Closing
// this one discards our reads, so that none lands late, and makes those of the peer fail.
class Connection {
 public:
  Connection(const Domain& domain, Queues& queues, std::function<void(const Error&)> on_failure);
  // Without a shared completion queue it opens its own.
  void open(fid_cq* shared_completions, fid_eq* events);

  // These are as in rdma::Endpoint.
  const std::string& address() const { return address_; }
  const Lane& lane() const { return domain_.lane(); }
  void connect(std::string_view peer_address);
  void send(const Label& label, SharedBytes bytes, Completion done);
  void read(const ReadBatch& batch, Completion done);
  uint32_t add_key(std::string_view key);
  void write(std::span<const Write> writes, Completion done);
  // Its user has dropped it.
  void abandon(Completion closed);

  // For the worker.
  fid_cq* own_completions() const { return completions_.get(); }
  void complete(Request& request, size_t length);
  void fail(const Error& failure);
  void resume();
  bool is_open() const { return !failure_; }
  // It has ended, but its endpoint must stay open for now.
  bool lingers() const { return failure_ && endpoint_; }
  void close_if_done_lingering();
  bool is_removable() const { return is_abandoned_ && !endpoint_; }

 private:
  using Waiting = std::deque<std::list<Operation>::iterator>;

  bool may_be_accepting() const;
  void make_buffers();
  void find_address();
  void start(Operation operation, Waiting& waiting);
  void post();
  bool post_receives();
  bool post_from(Waiting& waiting, std::vector<Request*>& idle);
  ssize_t post_fragment(Operation& message, Request& request);
  ssize_t post_read(Operation& batch, Request& request);
  ssize_t post_write(Operation& batch, Request& request);
  void post_later();
  void take_fragment(std::string_view fragment);
  void finish(std::list<Operation>::iterator operation, const MaybeError& failure);
  void unlink_shared_memory();

  const Domain& domain_;
  Queues& queues_;
  std::function<void(const Error&)> on_failure_;
  const size_t fragment_bytes_;
  const uint64_t token_ = random_word();
  Reassembly reassembly_;
  std::string address_;
  std::string shared_memory_name_;

  fi_addr_t peer_ = FI_ADDR_UNSPEC;
  uint64_t peers_token_ = 0;
  uint64_t messages_ = 0;
  std::vector<Key> keys_;  // Those for writes.
  MaybeError failure_;
  std::chrono::steady_clock::time_point failed_at_;
  bool has_heard_ = false;
  bool has_stopped_ = false;
  bool is_abandoned_ = false;
  bool wants_to_post_ = false;

  std::list<Operation> operations_;
  Waiting waiting_messages_;
  Waiting waiting_batches_;
  std::vector<Request> requests_;
  std::array<std::vector<Request*>, 3> idle_;  // By kind.

  // The endpoint must close first.
  std::unique_ptr<char, void (*)(void*)> buffers_{nullptr, std::free};
  Owned<fid_mr> registration_;
  Owned<fid_cq> completions_;
  Owned<fid_av> addresses_;
  Owned<fid_ep> endpoint_;
};

}  // namespace tensorferry::detail::libfabric
