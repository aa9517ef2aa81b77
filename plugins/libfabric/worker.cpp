#include "worker.h"

#include <poll.h>
#include <rdma/fi_errno.h>

#include <algorithm>

namespace tensorferry::detail::libfabric {
namespace {

constexpr size_t kCompletionsPerRead = 64;

// The connection outlives it, until a shared completion queue can hold no more entries that point into it.
class FabricEndpoint final : public Endpoint {
 public:
  explicit FabricEndpoint(Connection& connection) : connection_(connection) {}
  ~FabricEndpoint() override { connection_.abandon(std::move(closed_)); }

  std::string address() const override { return connection_.address(); }
  void connect(const std::string& peer_address) override { connection_.connect(peer_address); }
  void send(const Label& label, SharedBytes bytes, Completion done) override {
    connection_.send(label, std::move(bytes), std::move(done));
  }
  void read(const ReadBatch& batch, Completion done) override { connection_.read(batch, std::move(done)); }
  uint32_t add_key(std::string_view key) override { return connection_.add_key(key); }
  void write(std::span<const Write> writes, Completion done) override { connection_.write(writes, std::move(done)); }
  void when_closed(Completion closed) override { closed_ = std::move(closed); }
  std::vector<Lane> lanes() const override { return {connection_.lane()}; }
  const void* handle() const override { return &connection_; }

 private:
  Connection& connection_;
  Completion closed_;
};

template <class Item>
Item take_first(std::deque<Item>& items) {
  Item first = std::move(items.front());
  items.pop_front();
  return first;
}

}  // namespace

FabricWorker::FabricWorker(std::shared_ptr<Domain> domain, std::function<void(Arrival)> on_arrival)
    : domain_(std::move(domain)), on_arrival_(std::move(on_arrival)) {
  if (domain_->offer.provider == Provider::Tcp) {
    shared_completions_ = domain_->open_completion_queue(FI_WAIT_FD);
    domain_->library.check(fi_control(&shared_completions_->fid, FI_GETWAIT, &descriptor_),
                           "give a descriptor to wait on");
  }
  if (domain_->offer.provider != Provider::Efa) return;
  // EFA aborts the process over an error that belongs to no operation, unless it can put it here.
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_NONE;
  events_ = open_object<fid_eq>(domain_->library, "open an event queue",
                                [&](auto** made) { return fi_eq_open(domain_->fabric(), &attributes, made, nullptr); });
}

FabricWorker::~FabricWorker() {
  if (std::ranges::any_of(connections_, &Connection::lingers)) domain_->is_retired = true;
  while (!queues_.callbacks.empty()) ignore_error(take_first(queues_.callbacks));
}

std::unique_ptr<Endpoint> FabricWorker::make_endpoint(std::function<void(const Error&)> on_failure) {
  Connection& connection = connections_.emplace_back(*domain_, queues_, std::move(on_failure));
  std::unique_ptr<Endpoint> endpoint;
  const MaybeError failure = error_from([&] {
    connection.open(shared_completions_.get(), events_.get());
    endpoint = std::make_unique<FabricEndpoint>(connection);
  });
  if (!failure) return endpoint;
  connection.abandon(nullptr);
  throw Error(*failure);
}

bool FabricWorker::progress() {
  const bool busy = advance();
  while (!queues_.arrivals.empty()) on_arrival_(take_first(queues_.arrivals));
  while (!queues_.callbacks.empty()) take_first(queues_.callbacks)();
  return busy;
}

bool FabricWorker::advance() {
  if (domain_->is_retired) return false;
  bool busy = false;
  if (shared_completions_) {
    if (queues_.abandoned > 0) std::ranges::for_each(connections_, &Connection::close_if_done_lingering);
    busy = take_completions(*shared_completions_, nullptr);
  } else {
    for (Connection& each : connections_) busy |= each.is_open() && take_completions(*each.own_completions(), &each);
  }
  if (events_) take_events();
  for (Connection* connection : std::exchange(queues_.wanting_to_post, {})) connection->resume();
  if (queues_.abandoned > 0 && is_drained_)
    queues_.abandoned -= connections_.remove_if([](const Connection& each) { return each.is_removable(); });
  return busy || !queues_.arrivals.empty() || !queues_.callbacks.empty();
}

// Nothing is posted meanwhile, so this ends.
bool FabricWorker::take_completions(fid_cq& queue, Connection* owner) {
  std::array<fi_cq_msg_entry, kCompletionsPerRead> entries;
  for (bool has_taken = false; owner == nullptr || owner->is_open(); has_taken = true) {
    const ssize_t count = fi_cq_read(&queue, entries.data(), entries.size());
    const bool is_empty = count == -FI_EAGAIN || count == 0;
    if (owner == nullptr) is_drained_ = is_empty;
    if (is_empty) return has_taken;
    if (count == -FI_EAVAIL && take_error(queue, owner)) continue;
    if (count < 0) {
      const Error failure =
          make_error({ErrorCode::System, Reason::LibfabricFailed}, "libfabric cannot read its completions: {}",
                     domain_->library.fi_strerror(static_cast<int>(-count)));
      owner != nullptr ? owner->fail(failure) : fail_all(failure);
      return has_taken;
    }
    for (const fi_cq_msg_entry& entry : std::span(entries).first(count)) {
      auto& request = *static_cast<Request*>(entry.op_context);
      request.connection->complete(request, entry.len);
    }
    if (queues_.abandoned == 0 && static_cast<size_t>(count) < entries.size()) break;
  }
  return true;
}

bool FabricWorker::take_error(fid_cq& queue, Connection* owner) {
  std::array<char, 256> details{};
  fi_cq_err_entry entry{};
  entry.err_data = details.data();
  entry.err_data_size = details.size() - 1;
  if (fi_cq_readerr(&queue, &entry, 0) <= 0) return false;
  Connection* connection = owner;
  if (owner == nullptr && entry.op_context != nullptr) connection = static_cast<Request*>(entry.op_context)->connection;
  if (connection != nullptr && !connection->is_open()) return true;
  // EFA's own text tells, for example, of a security group that blocks it.
  std::array<char, 256> text{};
  const char* own =
      events_ ? fi_cq_strerror(&queue, entry.prov_errno, entry.err_data, text.data(), text.size() - 1) : nullptr;
  const Error failure = domain_->library.loss_of_peer(entry.err, own != nullptr ? own : "");
  connection != nullptr ? connection->fail(failure) : fail_all(failure);
  return true;
}

// EFA does not say which endpoint is meant.
void FabricWorker::take_events() {
  uint32_t type = 0;
  fi_eq_entry event{};
  if (fi_eq_read(events_.get(), &type, &event, sizeof event, 0) != -FI_EAVAIL) return;
  fi_eq_err_entry entry{};
  fi_eq_readerr(events_.get(), &entry, 0);
  fail_all(make_error({ErrorCode::System, Reason::LibfabricFailed}, "the EFA device has failed: {}",
                      domain_->library.fi_strerror(std::abs(entry.err))));
}

void FabricWorker::fail_all(const Error& failure) {
  for (Connection& connection : connections_) connection.fail(failure);
}

bool FabricWorker::arm() {
  if (domain_->is_retired) return true;
  if (descriptor_ < 0) return !advance() && queues_.wanting_to_post.empty();
  fid* queue = &shared_completions_->fid;
  if (advance() || fi_trywait(domain_->fabric(), &queue, 1) != 0) return false;
  pollfd ready{descriptor_, POLLIN, 0};  // The loop is told only of edges.
  return poll(&ready, 1, 0) == 0;
}

}  // namespace tensorferry::detail::libfabric
