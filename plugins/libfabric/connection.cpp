#include "connection.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace tensorferry::detail::libfabric {
namespace {

constexpr size_t kMostBufferedBytes = size_t{512} << 10;  // In each direction.
constexpr size_t kLongestName = 256;
constexpr std::chrono::seconds kLongestLinger{15};

template <class Value>
Value value_in(std::string_view bytes) {
  Value value{};
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

Key key_in(std::string_view bytes) {
  if (bytes.size() != sizeof(Key)) fail(ErrorCode::Refused, "the peer's key is not one of libfabric's");
  return value_in<Key>(bytes);
}

// After `posted` more bytes of a read or write of `length`.
void advance(Operation& batch, size_t posted, size_t length) {
  if ((batch.offset += posted) < length) return;
  batch.offset = 0;
  ++batch.next_part;
}

constexpr size_t index_of(Request::Kind kind) { return static_cast<size_t>(kind); }

}  // namespace

Connection::Connection(const Domain& domain, Queues& queues, std::function<void(const Error&)> on_failure)
    : domain_(domain),
      queues_(queues),
      on_failure_(std::move(on_failure)),
      fragment_bytes_(domain.fragment_bytes()),
      reassembly_(fragment_bytes_ - sizeof(FragmentHeader)) {}

void Connection::open(fid_cq* shared_completions, fid_eq* events) {
  const Library& library = domain_.library;
  make_buffers();
  if (shared_completions == nullptr) completions_ = domain_.open_completion_queue(FI_WAIT_NONE);
  fid_cq& completions = *(completions_ ? completions_.get() : shared_completions);
  fi_av_attr attributes{};
  attributes.type = FI_AV_TABLE;
  attributes.count = 1;
  addresses_ = open_object<fid_av>(library, "open an address table", [&](auto** made) {
    return fi_av_open(domain_.handle(), &attributes, made, nullptr);
  });
  endpoint_ = domain_.open_endpoint();
  library.check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind an address table");
  library.check(fi_ep_bind(endpoint_.get(), &completions.fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");
  if (events != nullptr) library.check(fi_ep_bind(endpoint_.get(), &events->fid, 0), "bind an event queue");
  library.check(fi_enable(endpoint_.get()), "enable an endpoint");
  find_address();
  post();
}

// Messages are copied to and from these, since EFA takes only registered memory.
void Connection::make_buffers() {
  const size_t count = std::min(Domain::kMostBuffers, kMostBufferedBytes / fragment_bytes_);
  // Whole pages, which verbs may keep from a forked child.
  const size_t page = getpagesize();
  const size_t length = (2 * count * fragment_bytes_ + page - 1) / page * page;
  buffers_.reset(static_cast<char*>(std::aligned_alloc(page, length)));
  if (!buffers_) throw std::bad_alloc();
  registration_ = domain_.register_range(buffers_.get(), length, FI_SEND | FI_RECV, false);
  requests_.resize(2 * count + Domain::kMostOneSided);
  for (size_t i = 0; i < requests_.size(); ++i) {
    Request& request = requests_[i];
    request.connection = this;
    if (i < 2 * count) {
      request.kind = i < count ? Request::Kind::Receive : Request::Kind::Send;
      request.buffer = buffers_.get() + i * fragment_bytes_;
    }
    idle_.at(index_of(request.kind)).push_back(&request);
  }
}

// An address is the protocol, a zero byte, the token and the provider's name for the endpoint.
void Connection::find_address() {
  std::string name(kLongestName, 0);
  size_t length = name.size();
  domain_.library.check(fi_getname(&endpoint_->fid, name.data(), &length), "name an endpoint");
  if (domain_.offer.provider == Provider::SharedMemory) {
    shared_memory_name_ = name.c_str() + name.find("://") + std::strlen("://");
  } else {
    name.resize(length);  // That of shm is text of any length, and stays padded.
  }
  address_ = fmt::format("{}/{}", domain_.offer.protocol, fragment_bytes_) + '\0';
  address_.append(reinterpret_cast<const char*>(&token_), sizeof token_).append(name);
}

void Connection::connect(std::string_view peer_address) {
  if (failure_) throw Error(*failure_);
  const std::string_view protocol(address_.c_str(), address_.find('\0') + 1);
  // libfabric reads an address of its own length, whatever it is given.
  if (!peer_address.starts_with(protocol) || peer_address.size() != address_.size()) {
    detail::fail({ErrorCode::NoPath, Reason::NoLibfabricProvider},
                 "libfabric uses {} here, and another provider or kind of address at the peer; give both ends the same "
                 "libfabric and FI_PROVIDER",
                 domain_.offer.protocol);
  }
  peers_token_ = value_in<uint64_t>(peer_address.substr(protocol.size()));
  const std::string name(peer_address.substr(protocol.size() + sizeof peers_token_));
  const int inserted = fi_av_insert(addresses_.get(), name.data(), 1, &peer_, 0, nullptr);
  domain_.library.check(inserted == 0 ? -FI_EADDRNOTAVAIL : inserted, "reach the peer");
}

void Connection::send(const Label& label, SharedBytes bytes, Completion done) {
  const size_t length = bytes ? bytes->size() : 0;
  start({.done = std::move(done),
         .parts = reassembly_.count_fragments(length),
         .header = {peers_token_, label, messages_++, static_cast<uint32_t>(length)},
         .bytes = std::move(bytes)},
        waiting_messages_);
}

void Connection::read(const ReadBatch& batch, Completion done) {
  Operation operation{.done = std::move(done), .parts = batch.reads.size(), .reads = batch.reads};
  for (const RegisteredMemory* memory : batch.registrations) operation.descriptors.push_back(memory->handle);
  for (const std::string_view key : batch.keys) operation.keys.push_back(key_in(key));
  start(std::move(operation), waiting_batches_);
}

uint32_t Connection::add_key(std::string_view key) {
  keys_.push_back(key_in(key));
  return static_cast<uint32_t>(keys_.size() - 1);
}

void Connection::write(std::span<const Write> writes, Completion done) {
  if (std::ranges::any_of(writes, &Write::adds)) detail::fail(ErrorCode::NoPath, "EFA has no atomic addition");
  start({.done = std::move(done), .parts = writes.size(), .writes = writes}, waiting_batches_);
}

// It joins the others only when nothing can throw any more.
void Connection::start(Operation operation, Waiting& waiting) {
  std::list<Operation> added;
  const auto position = added.insert(added.end(), std::move(operation));
  if (!failure_) waiting.push_back(position);
  operations_.splice(operations_.end(), added);
  ++queues_.operations;
  if (failure_ || position->parts == 0) {
    if (!failure_) waiting.pop_back();
    return finish(position, failure_);
  }
  post();
}

void Connection::resume() {
  wants_to_post_ = false;
  post();
}

void Connection::post_later() {
  if (!wants_to_post_) queues_.wanting_to_post.push_back(this);
  wants_to_post_ = true;
}

// Messages go first, since each may release a grant or end a transfer.
void Connection::post() {
  if (failure_) return;
  const MaybeError failure = error_from([this] {
    const bool had_room = post_receives() && post_from(waiting_messages_, idle_[index_of(Request::Kind::Send)]) &&
                          post_from(waiting_batches_, idle_[index_of(Request::Kind::OneSided)]);
    if (!had_room) post_later();
  });
  if (failure) fail(*failure);
}

bool Connection::post_receives() {
  for (std::vector<Request*>& idle = idle_[index_of(Request::Kind::Receive)]; !idle.empty(); idle.pop_back()) {
    const ssize_t result = fi_recv(endpoint_.get(), idle.back()->buffer, fragment_bytes_,
                                   fi_mr_desc(registration_.get()), FI_ADDR_UNSPEC, idle.back());
    if (result == -FI_EAGAIN) return false;
    domain_.library.check(result, "post a receive");
  }
  return true;
}

// False if the provider has no room. A lack of requests ends with one of our own completions.
bool Connection::post_from(Waiting& waiting, std::vector<Request*>& idle) {
  for (; !waiting.empty() && !idle.empty(); idle.pop_back()) {
    Request& request = *idle.back();
    Operation& operation = *(request.operation = waiting.front());
    const ssize_t result = request.kind == Request::Kind::Send ? post_fragment(operation, request)
                           : operation.writes.empty()          ? post_read(operation, request)
                                                               : post_write(operation, request);
    if (result == -FI_EAGAIN) return false;
    if (result != 0) throw domain_.library.loss_of_peer(static_cast<int>(-result));
    ++operation.unfinished;
    if (operation.next_part == operation.parts) waiting.pop_front();
  }
  return true;
}

ssize_t Connection::post_fragment(Operation& message, Request& request) {
  const std::string_view bytes =
      reassembly_.fragment_of(message.bytes ? std::string_view(*message.bytes) : "", message.next_part);
  message.header.index = static_cast<uint32_t>(message.next_part);
  std::memcpy(request.buffer, &message.header, sizeof message.header);
  bytes.copy(request.buffer + sizeof message.header, bytes.size());
  const ssize_t result = fi_send(endpoint_.get(), request.buffer, sizeof message.header + bytes.size(),
                                 fi_mr_desc(registration_.get()), peer_, &request);
  if (result == 0) ++message.next_part;
  return result;
}

ssize_t Connection::post_read(Operation& batch, Request& request) {
  const Read& read = batch.reads[batch.next_part];
  const Key& key = batch.keys[read.key];
  const size_t length = std::min(read.length - batch.offset, domain_.offer.info->ep_attr->max_msg_size);
  const ssize_t result =
      fi_read(endpoint_.get(), reinterpret_cast<void*>(read.destination + batch.offset), length,
              batch.descriptors[read.registration], peer_, read.source + batch.offset - key.base, key.key, &request);
  if (result == 0) advance(batch, length, read.length);
  return result;
}

ssize_t Connection::post_write(Operation& batch, Request& request) {
  const Write& write = batch.writes[batch.next_part];
  const Key& key = keys_[write.key];
  const size_t length = std::min(write.length - batch.offset, domain_.offer.info->ep_attr->max_msg_size);
  const iovec source{reinterpret_cast<void*>(write.source + batch.offset), length};
  const fi_rma_iov destination{write.destination + batch.offset - key.base, length, key.key};
  void* descriptor = write.registration->handle;
  const fi_msg_rma message{&source, &descriptor, 1, peer_, &destination, 1, &request, 0};
  // By default it would complete as soon as its source may be reused.
  const ssize_t result = fi_writemsg(endpoint_.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  if (result == 0) advance(batch, length, write.length);
  return result;
}

void Connection::complete(Request& request, size_t length) {
  has_heard_ |= request.kind == Request::Kind::Receive;
  if (failure_) return;
  const MaybeError failure = error_from([&] {
    idle_.at(index_of(request.kind)).push_back(&request);
    post_later();
    if (request.kind == Request::Kind::Receive)
      return take_fragment({request.buffer, std::min(length, fragment_bytes_)});
    Operation& operation = *request.operation;
    if (--operation.unfinished == 0 && operation.next_part == operation.parts) finish(request.operation, {});
  });
  if (failure) fail(*failure);
}

void Connection::take_fragment(std::string_view fragment) {
  if (fragment.size() < sizeof(FragmentHeader)) return;
  const auto header = value_in<FragmentHeader>(fragment);
  if (header.token != token_) return;
  unlink_shared_memory();
  if (std::optional<std::string> message = reassembly_.add(header, fragment.substr(sizeof header)))
    queues_.arrivals.push_back({header.label, std::move(*message), this});
}

// The peer has mapped it by the time that it sends. Otherwise a process that is killed would leave it in /dev/shm.
void Connection::unlink_shared_memory() {
  if (!shared_memory_name_.empty()) shm_unlink(std::exchange(shared_memory_name_, {}).c_str());
}

void Connection::finish(std::list<Operation>::iterator operation, const MaybeError& failure) {
  queues_.callbacks.emplace_back([done = std::move(operation->done), failure] { done(failure); });
  operations_.erase(operation);
  --queues_.operations;
}

// tcp 2.6 uses freed memory if an endpoint closes between accepting a socket and reading its first bytes. One that is
// still waiting for its peer has moved nothing, and so may close later.
bool Connection::may_be_accepting() const {
  return domain_.offer.provider == Provider::Tcp && peer_ != FI_ADDR_UNSPEC && !has_heard_ && messages_ == 0 &&
         operations_.empty();
}

void Connection::close_if_done_lingering() {
  if (lingers() && (has_heard_ || std::chrono::steady_clock::now() - failed_at_ > kLongestLinger)) endpoint_.reset();
}

// Once fi_close() has returned, libfabric touches none of the buffers. If it fails, nothing says so, and the operations
// never end: their memory must count as in use.
void Connection::fail(const Error& failure) {
  if (failure_) return;
  failure_ = failure;
  failed_at_ = std::chrono::steady_clock::now();
  has_stopped_ = !endpoint_ || may_be_accepting() || fi_close(&endpoint_.release()->fid) == 0;
  waiting_messages_.clear();
  waiting_batches_.clear();
  if (on_failure_) {
    queues_.callbacks.emplace_back([this, failure] {
      if (const auto tell = std::exchange(on_failure_, nullptr)) tell(failure);
    });
  }
  if (!has_stopped_) return;
  while (!operations_.empty()) finish(operations_.begin(), failure);
}

void Connection::abandon(Completion closed) {
  on_failure_ = nullptr;
  fail({ErrorCode::PeerLost, "the rail was closed"});
  if (!has_stopped_) {
    operations_.push_back({std::move(closed)});
    queues_.operations -= operations_.size() - 1;
    return;
  }
  // After the callbacks that are queued, one of which points here.
  queues_.callbacks.emplace_back([this, closed = std::move(closed)] {
    is_abandoned_ = true;
    ++queues_.abandoned;
    if (closed) closed({});
  });
}

}  // namespace tensorferry::detail::libfabric
