#include "worker.h"

#include <array>
#include <cstring>
#include <deque>
#include <unordered_set>

namespace tensorferry::detail::ucx {
namespace {

constexpr unsigned kMessageId = 0;

class UcxWorker;

using UnpackedKey = std::unique_ptr<ucp_rkey, void (*)(ucp_rkey_h)>;
using UnpackedKeys = std::vector<UnpackedKey>;

// Requests with one completion, and what must live until UCX has finished them.
struct Operation {
  UcxWorker& worker;
  Completion done;
  Label label = {};
  SharedBytes bytes = {};
  std::shared_ptr<UnpackedKeys> keys = {};
  size_t unfinished = 1;  // The requests, and one while they are being posted.
  ucs_status_t status = UCS_OK;
};

class UcxWorker final : public Worker {
 public:
  UcxWorker(const Library& calls, SharedContext context, bool misses_events, std::function<void(Arrival)> on_arrival);
  ~UcxWorker() override;

  const std::string& address() const { return address_; }
  std::unique_ptr<Endpoint> make_endpoint(std::function<void(const Error&)> on_failure) override;

  bool progress() override {
    const bool busy = advance();
    while (!arrivals_.empty()) on_arrival_(take_first(arrivals_));
    while (!deferred_.empty()) take_first(deferred_)();
    return busy;
  }

  bool has_operations() const override { return !operations_.empty() || !deferred_.empty(); }
  int descriptor() const override { return descriptor_; }
  bool misses_events() const override { return misses_events_; }

  // On some devices a completion between the last progress and the arming raises no event.
  bool arm() override { return !has_work() && library.ucp_worker_arm(handle()) == UCS_OK && !advance(); }

  ucp_worker_h handle() const { return worker_.get(); }
  void defer(std::function<void()> task) { deferred_.push_back(std::move(task)); }

  Error error_for(ucs_status_t status) const {
    return make_error(ErrorCode::PeerLost, "UCX lost the peer: {}", library.ucs_status_string(status));
  }

  // `post` makes the requests from the operation, where it will stay, and the parameters. It passes each to track(),
  // and does not throw.
  template <class Post>
  void start(Operation values, ucp_request_param_t parameters, Post post) {
    auto owned = std::make_unique<Operation>(std::move(values));
    operations_.insert(owned.get());
    Operation* operation = owned.release();
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    parameters.cb.send = on_finished;
    parameters.user_data = operation;
    post(*operation, parameters);
    on_finished(nullptr, UCS_OK, operation);
  }

  static void track(Operation& operation, ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request)) {
      ++operation.unfinished;
    } else if (operation.status == UCS_OK) {
      operation.status = UCS_PTR_STATUS(request);
    }
  }

  const Library& library;

 private:
  bool has_work() const { return !arrivals_.empty() || !deferred_.empty(); }
  bool advance() const { return library.ucp_worker_progress(handle()) != 0 || has_work(); }

  static void on_finished(void* request, ucs_status_t status, void* user_data) {
    auto* operation = static_cast<Operation*>(user_data);
    if (request != nullptr) operation->worker.library.ucp_request_free(request);
    if (operation->status == UCS_OK) operation->status = status;
    if (--operation->unfinished == 0) operation->worker.finish(operation);
  }

  void finish(Operation* finished) {
    operations_.erase(finished);
    defer([this, operation = std::shared_ptr<Operation>(finished)] {
      operation->keys.reset();
      if (operation->done) operation->done(operation->status == UCS_OK ? MaybeError() : error_for(operation->status));
    });
  }

  template <class Item>
  static Item take_first(std::deque<Item>& items) {
    Item first = std::move(items.front());
    items.pop_front();
    return first;
  }

  static ucs_status_t on_message(void* self, const void* header, size_t header_length, void* data, size_t length,
                                 const ucp_am_recv_param_t* parameters);

  SharedContext context_;
  const bool misses_events_;
  std::unique_ptr<ucp_worker, decltype(&ucp_worker_destroy)> worker_;
  std::function<void(Arrival)> on_arrival_;
  std::string address_;
  int descriptor_ = -1;
  std::unordered_set<Operation*> operations_;
  std::deque<Arrival> arrivals_;
  std::deque<std::function<void()>> deferred_;
};

class UcxEndpoint final : public Endpoint {
 public:
  UcxEndpoint(UcxWorker& worker, std::function<void(const Error&)> on_failure)
      : worker_(worker), on_failure_(std::make_shared<decltype(on_failure)>(std::move(on_failure))) {}

  std::string address() const override { return worker_.address(); }

  void connect(const std::string& peer_address) override {
    ucp_ep_params_t parameters{};
    parameters.field_mask =
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    parameters.address = reinterpret_cast<const ucp_address_t*>(peer_address.data());
    parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    parameters.err_handler = {on_error, this};
    ucp_ep_h created = nullptr;
    worker_.library.check(worker_.library.ucp_ep_create(worker_.handle(), &parameters, &created), "reach the peer");
    endpoint_ = created;
  }

  ~UcxEndpoint() override {
    ucp_request_param_t parameters{};
    parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
    worker_.start({worker_, std::move(closed_)}, parameters, [&](Operation& operation, const ucp_request_param_t& all) {
      if (endpoint_ != nullptr) UcxWorker::track(operation, worker_.library.ucp_ep_close_nbx(endpoint_, &all));
    });
  }

  void send(const Label& label, SharedBytes bytes, Completion done) override {
    ucp_request_param_t parameters{};
    parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_FLAGS;
    parameters.memory_type = UCS_MEMORY_TYPE_HOST;
    parameters.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY;
    const std::string_view data = bytes ? std::string_view(*bytes) : "";
    worker_.start({worker_, std::move(done), label, std::move(bytes)}, parameters,
                  [&](Operation& operation, const ucp_request_param_t& all) {
                    UcxWorker::track(operation,
                                     worker_.library.ucp_am_send_nbx(endpoint_, kMessageId, &operation.label,
                                                                     sizeof(Label), data.data(), data.size(), &all));
                  });
  }

  void read(const ReadBatch& batch, Completion done) override {
    Operation values{.worker = worker_, .done = std::move(done), .keys = std::make_shared<UnpackedKeys>()};
    for (const std::string_view key : batch.keys) values.keys->push_back(unpack(key));
    ucp_request_param_t parameters{};
    parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND;
    parameters.memory_type = batch.into_vram ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    worker_.start(std::move(values), parameters, [&](Operation& operation, ucp_request_param_t all) {
      for (const Read& each : batch.reads) {
        if (operation.status != UCS_OK) return;
        all.memh = static_cast<ucp_mem_h>(batch.registrations[each.registration]->handle);
        UcxWorker::track(operation,
                         worker_.library.ucp_get_nbx(endpoint_, reinterpret_cast<void*>(each.destination), each.length,
                                                     each.source, (*operation.keys)[each.key].get(), &all));
      }
    });
  }

  uint32_t add_key(std::string_view key) override {
    if (!keys_) keys_ = std::make_shared<UnpackedKeys>();
    keys_->push_back(unpack(key));
    return static_cast<uint32_t>(keys_->size() - 1);
  }

  void write(std::span<const Write> writes, Completion done) override {
    worker_.start({.worker = worker_, .done = std::move(done), .keys = keys_}, {},
                  [&](Operation& operation, const ucp_request_param_t& common) {
                    for (const Write& each : writes) {
                      if (operation.status != UCS_OK) return;
                      UcxWorker::track(operation, each.adds ? add(each, common) : put(each, common));
                    }
                    // A put completes as soon as its source may be reused.
                    UcxWorker::track(operation, worker_.library.ucp_ep_flush_nbx(endpoint_, &common));
                  });
  }

  void when_closed(Completion closed) override { closed_ = std::move(closed); }

  std::vector<Lane> lanes() const override {
    std::array<ucp_transport_entry_t, 64> entries{};
    ucp_ep_attr_t attributes{};
    attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
    attributes.transports = {entries.data(), entries.size(), sizeof(ucp_transport_entry_t)};
    worker_.library.check(worker_.library.ucp_ep_query(endpoint_, &attributes), "name its transports");
    std::vector<Lane> found;
    for (unsigned i = 0; i < attributes.transports.num_entries; ++i) {
      const ucp_transport_entry_t& entry = entries.at(i);
      found.push_back({entry.transport_name, entry.device_name, kind_of_lane(entry.transport_name)});
    }
    return found;
  }

  const void* handle() const override { return endpoint_; }

 private:
  static void on_error(void* argument, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    const auto& self = *static_cast<UcxEndpoint*>(argument);
    self.worker_.defer([weak = std::weak_ptr(self.on_failure_), error = self.worker_.error_for(status)] {
      if (const auto on_failure = weak.lock()) (*on_failure)(error);
    });
  }

  ucs_status_ptr_t put(const Write& write, ucp_request_param_t parameters) const {
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH;
    parameters.memory_type = write.from_vram ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    parameters.memh = static_cast<ucp_mem_h>(write.registration->handle);
    return worker_.library.ucp_put_nbx(endpoint_, reinterpret_cast<void*>(write.source), write.length,
                                       write.destination, (*keys_)[write.key].get(), &parameters);
  }

  // It fetches the old value, because UCX does not always tell when an addition that fetches nothing has ended.
  ucs_status_ptr_t add(const Write& write, ucp_request_param_t parameters) const {
    parameters.op_attr_mask |=
        UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    parameters.memory_type = UCS_MEMORY_TYPE_HOST;
    parameters.datatype = ucp_dt_make_contig(sizeof(uint64_t));
    parameters.reply_buffer = reinterpret_cast<void*>(write.source);
    return worker_.library.ucp_atomic_op_nbx(endpoint_, UCP_ATOMIC_OP_ADD, parameters.reply_buffer, 1,
                                             write.destination, (*keys_)[write.key].get(), &parameters);
  }

  UnpackedKey unpack(std::string_view key) const {
    ucp_rkey_h unpacked = nullptr;
    worker_.library.check(worker_.library.ucp_ep_rkey_unpack(endpoint_, key.data(), &unpacked), "use the peer's key");
    return {unpacked, worker_.library.ucp_rkey_destroy};
  }

  UcxWorker& worker_;
  std::shared_ptr<std::function<void(const Error&)>> on_failure_;
  Completion closed_;
  std::shared_ptr<UnpackedKeys> keys_;  // Those for writes.
  ucp_ep_h endpoint_ = nullptr;
};

UcxWorker::UcxWorker(const Library& calls, SharedContext context, bool misses_events,
                     std::function<void(Arrival)> on_arrival)
    : library(calls),
      context_(std::move(context)),
      misses_events_(misses_events),
      worker_(nullptr, calls.ucp_worker_destroy),
      on_arrival_(std::move(on_arrival)) {
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h created = nullptr;
  library.check(library.ucp_worker_create(context_.get(), &parameters, &created), "create a worker");
  worker_.reset(created);
  library.check(library.ucp_worker_get_efd(created, &descriptor_), "give a descriptor to wait on");

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kMessageId;
  handler.cb = on_message;
  handler.arg = this;
  library.check(library.ucp_worker_set_am_recv_handler(created, &handler), "take active messages");

  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  library.check(library.ucp_worker_query(created, &attributes), "give its address");
  address_.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  library.ucp_worker_release_address(created, attributes.address);
}

UcxWorker::~UcxWorker() {
  on_arrival_ = [](const Arrival&) {};
  ignore_error([this] { UcxWorker::progress(); });
  for (Operation* operation : operations_) {
    operation->keys.reset();  // They come from a pool of the worker's.
    operation->status = UCS_ERR_CANCELED;
  }
  worker_.reset();
  // With its transports closed, UCX touches no buffer, whether or not it has said so.
  while (!operations_.empty()) finish(*operations_.begin());
  while (!deferred_.empty()) ignore_error(take_first(deferred_));
}

std::unique_ptr<Endpoint> UcxWorker::make_endpoint(std::function<void(const Error&)> on_failure) {
  return std::make_unique<UcxEndpoint>(*this, std::move(on_failure));
}

ucs_status_t UcxWorker::on_message(void* self, const void* header, size_t header_length, void* data, size_t length,
                                   const ucp_am_recv_param_t* parameters) {
  if (header_length != sizeof(Label) || (parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) return UCS_OK;
  auto& worker = *static_cast<UcxWorker*>(self);
  Arrival& arrival = worker.arrivals_.emplace_back();
  std::memcpy(&arrival.label, header, sizeof(Label));
  if ((parameters->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0) arrival.endpoint = parameters->reply_ep;
  if (length > 0) arrival.bytes.assign(static_cast<const char*>(data), length);
  return UCS_OK;
}

}  // namespace

std::unique_ptr<Worker> make_ucx_worker(const Library& library, SharedContext context, bool misses_events,
                                        std::function<void(Arrival)> on_arrival) {
  return std::make_unique<UcxWorker>(library, std::move(context), misses_events, std::move(on_arrival));
}

}  // namespace tensorferry::detail::ucx
