#include "moe/links/handshake.h"

#include "base/wire.h"
#include "moe/geometry.h"
#include "moe/send_buffers.h"
#include "net/message_socket.h"
#include "net/socket.h"

namespace tensorferry::detail::moe {
namespace {

// Covers the offer, the states, the inbox and the messages together.
constexpr uint32_t kProtocolVersion = 6;
constexpr size_t kMostTextBytes = 1024;
constexpr uint8_t kAnyLink = 0xff;

std::string_view bytes_of(const Secret& secret) {
  return {reinterpret_cast<const char*>(secret.data()), secret.size()};
}

// Stands for a nonce where others can see it.
std::string public_name(const Secret& nonce) {
  const Digest digest = sha256(bytes_of(nonce));
  std::string name;
  for (const uint8_t byte : std::span(digest).first(16)) name += fmt::format("{:02x}", byte);
  return name;
}

std::string offer_key(const std::string& group, uint32_t from, uint32_t to) {
  return fmt::format("tensorferry/{}/{}/{}", group, from, to);
}

// One of these starts the value of each state.
constexpr char kSucceeded = '=';
constexpr char kUnusable = '?';
constexpr char kFailed = '!';

// Such a failure ends the handshake, since a fallback would outlast its cause. CUDA has no error of its own for a lack
// of descriptors, so that is found by asking for some. An RDMA library's failure has a reason, and may well last.
bool is_shortage(const Error& error) {
  return (error.code() == ErrorCode::System && error.reason() == Reason::None) ||
         std::string_view(error.what()).find("OUT_OF_MEMORY") != std::string::npos ||
         error_from([] { const std::array<EventFd, 3> spares; });
}

std::unique_ptr<Buffer> map_inbox(const LinkMaker& maker, ShareableHandle handle) {
  return maker.backend.map(std::move(handle), round_up(maker.group.inbox_bytes(), kChunkGranularity));
}

std::unique_ptr<Buffer> map_send_buffers(const LinkMaker& maker, ShareableHandle handle) {
  return maker.backend.map(std::move(handle), SendBuffers::total_bytes(maker.group, maker.options.config));
}

}  // namespace

Handshake::Handshake(const LinkMaker& maker, uint32_t peer) : maker_(maker), peer_(peer) { restart(); }

void Handshake::restart() {
  state_ = State::Offered;
  posts_ = 0;
  link_ = {};
  liveness_dial_.reset();
  mine_ = {.nonce = random_value<Secret>(),
           .parameters = fmt::format("{}, in_flight={}, message_bytes={}, moe_send_buffer_mib={}",
                                     to_string(maker_.options.shape), maker_.group.slots, maker_.group.message_bytes,
                                     maker_.options.config.moe_send_buffer_mib),
           .host = HostIdentity::current(),
           .on_gpu = maker_.on_gpu,
           .link = maker_.options.link,
           .nvlink = maker_.nvlink != nullptr ? maker_.nvlink->encode() : ""};
  for (const RdmaLibrary* library : maker_.libraries) mine_.libraries += static_cast<char>(library->path);
  mine_.socket = "tensorferry-moe-" + public_name(mine_.nonce);
  listener_ = listen_unix(mine_.socket);
  publish_offer();
}

void Handshake::publish_offer() const {
  WireWriter writer;
  writer.put(kProtocolVersion).put(mine_.nonce).put(mine_.echo).put_string(mine_.parameters).put(mine_.host);
  writer.put_string(mine_.socket).put_flag(mine_.on_gpu).put(mine_.link ? static_cast<uint8_t>(*mine_.link) : kAnyLink);
  writer.put_string(mine_.nvlink).put_string(mine_.libraries);
  maker_.options.store->set(offer_key(maker_.options.name, maker_.group.rank, peer_), writer.take());
}

std::optional<Handshake::Offer> Handshake::read_offer() {
  const auto bytes = maker_.options.store->get(offer_key(maker_.options.name, peer_, maker_.group.rank));
  if (!bytes) return std::nullopt;
  WireReader reader(*bytes);
  saw_other_version_ = reader.remaining() < sizeof kProtocolVersion || reader.get<uint32_t>() != kProtocolVersion;
  if (saw_other_version_) return std::nullopt;  // It may be left from an earlier run.
  Offer offer{reader.get<Secret>(),
              reader.get<Secret>(),
              std::string(reader.get_string(kMostTextBytes)),
              reader.get<HostIdentity>(),
              std::string(reader.get_string(kMostTextBytes)),
              reader.get_flag()};
  if (const auto link = reader.get<uint8_t>(); link != kAnyLink) offer.link = static_cast<Link>(link);
  offer.nvlink = reader.get_string(kMostTextBytes);
  offer.libraries = reader.get_string(kMostTextBytes);
  return offer;
}

bool Handshake::advance() {
  if (state_ == State::Probing) return proxy_channel_->has_reached_peer();
  if (state_ == State::Trying) finish_trial();
  if (state_ == State::Dialing) return finish_dialing();
  // Read before the answer: a peer that has finished may already be making its next offer.
  const std::optional<Offer> offer = read_offer();
  if (state_ == State::Offered && offer) match_offer(*offer);
  while (state_ != State::Offered && state_ <= State::SentProxyInfo) {
    const std::string key = state_key(theirs_.nonce);
    const std::optional<std::string> answer = maker_.options.store->get(key);
    if (!answer) {
      if (offer && offer->nonce != theirs_.nonce) restart();  // The peer died or gave up, and is back.
      break;
    }
    maker_.options.store->remove(key);
    take_answer(*answer);
  }
  return state_ == State::Dialing ? finish_dialing() : state_ == State::Done;
}

std::string Handshake::what_is_missing() const {
  if (saw_other_version_) return "it speaks another version of the protocol";
  if (state_ == State::Probing) return "the proxy got no answer from it";
  if (state_ == State::Trying) return "an RDMA write did not reach it";
  if (state_ == State::Dialing && liveness_dial_) return liveness_dial_->what_is_missing();
  return state_ == State::Offered ? "it did not call connect for this rank in time" : "it stopped answering";
}

void Handshake::match_offer(const Offer& offer) {
  if (std::exchange(mine_.echo, offer.nonce) != offer.nonce) publish_offer();
  if (offer.echo != mine_.nonce) return;
  theirs_ = offer;
  if (theirs_.parameters != mine_.parameters) {
    fail(ErrorCode::InvalidArgument, "it has {}, but this rank has {}", quote(theirs_.parameters),
         quote(mine_.parameters));
  }
  untried_libraries_ = maker_.libraries;
  std::erase_if(untried_libraries_, [this](const RdmaLibrary* library) {
    return theirs_.libraries.find(static_cast<char>(library->path)) == std::string::npos;
  });
  if (const std::string reason = why_not_mappable(); !reason.empty()) return use_next_kind(reason);
  try_step(State::SentInbox, [this] { return shares_sockets() ? send_inbox() : describe_inbox(); });
}

std::string Handshake::why_not_mappable() const {
  if (mine_.link == Link::Proxy) return "this rank asks for the proxy";
  if (theirs_.link == Link::Proxy) return "the peer asks for the proxy";
  if (mine_.link == Link::Network) return "this rank asks for a network link";
  if (theirs_.link == Link::Network) return "the peer asks for a network link";
  if (shares_sockets()) return mine_.on_gpu == theirs_.on_gpu ? "" : "one rank is on a GPU and the other on the CPU";
  std::string apart =
      mine_.host.same_host(theirs_.host) ? "the peer is in another network namespace" : "the peer is on another host";
  if (maker_.nvlink == nullptr) return apart;
  // Both ranks find it usable, or neither does.
  const Verdict fabric = maker_.nvlink->judge(theirs_.nvlink);
  if (fabric.kind == Verdict::Kind::Usable) return "";
  const bool is_expected = fabric.kind == Verdict::Kind::Rejected || !mine_.nvlink.empty() || !theirs_.nvlink.empty();
  return is_expected ? fmt::format("{}, and {}", apart, fabric.reason) : apart;
}

void Handshake::post(State state, char outcome, const std::string& value) {
  state_ = state;
  ++posts_;
  maker_.options.store->set(state_key(mine_.nonce), outcome + value);  // Some stores take an empty value for none.
}

std::string Handshake::state_key(const Secret& nonce) const {
  return fmt::format("tensorferry/{}/{}/{}", maker_.options.name, public_name(nonce), posts_);
}

void Handshake::take_answer(const std::string& answer) {
  const std::string value = answer.substr(std::min<size_t>(answer.size(), 1));
  if (answer.starts_with(kFailed)) fail(ErrorCode::System, "the peer reports: {}", quote(value));
  if (state_ == State::SentProxyInfo) {
    proxy_channel_->start(value);
    state_ = State::Probing;
  } else if (!own_failure_.empty() || answer.starts_with(kUnusable)) {
    use_next_kind(own_failure_.empty() ? "the peer reports: " + quote(value) : own_failure_);
  } else if (state_ == State::SentInbox) {
    try_step(State::MappedInbox, [&] { return shares_sockets() ? map_outbox() : map_described_outbox(value); });
  } else if (state_ == State::SentNetworkInfo) {
    try_step(State::SentEndpointCount, [&] { return take_network_info(value); });
  } else if (state_ == State::SentEndpointCount) {
    start_trial(value);
  } else {
    state_ = liveness_dial_ ? State::Dialing : State::Done;
  }
}

void Handshake::try_step(State state, const std::function<std::string()>& step) {
  std::string value;
  const MaybeError failure = error_from([&] { value = step(); });
  if (failure && is_shortage(*failure)) give_up(state, *failure);
  own_failure_ = failure ? failure->what() : "";
  post(state, failure ? kUnusable : kSucceeded, failure ? own_failure_ : value);
}

// The peer then need not wait for its deadline.
void Handshake::give_up(State state, const Error& cause) {
  post(state, kFailed, cause.what());
  throw Error(cause);
}

std::string Handshake::send_inbox() {
  link_.inbox = maker_.take_inbox(peer_);
  const UniqueFd file = link_.inbox->share(HandleForms::WithinHost).file;
  const bool exposes = maker_.send_buffers != nullptr;
  const UniqueFd buffers = exposes ? maker_.send_buffers->share(HandleForms::WithinHost).file : UniqueFd();
  const std::array files{file.get(), maker_.monitor->file(), buffers.get()};
  MessageSocket socket(connect_unix(theirs_.socket));
  socket.send(bytes_of(theirs_.nonce), std::span(files).first(exposes ? 3 : 2));
  // Of the two sockets between them, both ranks keep the one that the lower rank dialled.
  if (maker_.group.rank < peer_) link_.liveness.socket = socket.release();
  return {};
}

// The peer has said that it sent its inbox, so the message is waiting.
std::string Handshake::map_outbox() {
  while (UniqueFd accepted = accept_connection(listener_.get())) {
    MessageSocket socket(std::move(accepted));
    std::optional<Message> message;
    ignore_error([&] { message = socket.receive(); });
    if (!message || !equal_in_constant_time(sha256(message->bytes), sha256(bytes_of(mine_.nonce)))) continue;
    const bool exposes = maker_.send_buffers != nullptr;
    if (message->files.size() != (exposes ? 3 : 2))
      fail(ErrorCode::System, "cannot receive the peer's inbox: too many open files");
    link_.outbox = map_inbox(maker_, {HandleForm::Descriptor, std::move(message->files[0])});
    if (exposes) link_.peer_buffers = map_send_buffers(maker_, {HandleForm::Descriptor, std::move(message->files[2])});
    link_.liveness.status = PeerMonitor::open_status(message->files[1]);
    if (peer_ < maker_.group.rank) link_.liveness.socket = socket.release();
    return {};
  }
  fail(ErrorCode::System, "the peer's inbox did not arrive");
}

// The fabric handles go through the store.
std::string Handshake::describe_inbox() {
  link_.inbox = maker_.take_inbox(peer_);
  WireWriter description;
  description.put(link_.inbox->share(HandleForms::BetweenHosts).bytes);
  if (maker_.send_buffers != nullptr) description.put(maker_.send_buffers->share(HandleForms::BetweenHosts).bytes);
  return description.put_raw(offer_liveness()).take();
}

// The lower rank's addresses, or nothing.
std::string Handshake::offer_liveness() {
  const bool listens = maker_.group.rank < peer_;
  // Not the nonces themselves, since an address may lead to another program.
  const auto proof = [](const Secret& nonce) {
    return WireWriter().put(sha256("liveness" + std::string(bytes_of(nonce)))).take();
  };
  LivenessDial& dial = liveness_dial_.emplace(proof(listens ? mine_.nonce : theirs_.nonce),
                                              proof(listens ? theirs_.nonce : mine_.nonce));
  return listens ? dial.listen(maker_.options.config) : "";
}

std::string Handshake::map_described_outbox(std::string_view description) {
  WireReader reader(description);
  const auto next_handle = [&] {
    return ShareableHandle{HandleForm::Fabric, {}, reader.get<decltype(ShareableHandle::bytes)>()};
  };
  link_.outbox = map_inbox(maker_, next_handle());
  if (maker_.send_buffers != nullptr) link_.peer_buffers = map_send_buffers(maker_, next_handle());
  if (liveness_dial_) liveness_dial_->dial(reader.get_raw(reader.remaining()));
  return {};
}

std::string Handshake::open_network_link(const RdmaLibrary& library) {
  // The inbox that was set aside for a mapped link makes room for this one's.
  ignore_error([this] { maker_.take_inbox(peer_); });
  auto channel = maker_.network().open(library, peer_);
  network_channel_ = channel.get();
  link_.channel = std::move(channel);
  return WireWriter().put_string(network_channel_->connection_info()).put_raw(offer_liveness()).take();
}

std::string Handshake::take_network_info(std::string_view info) {
  WireReader reader(info);
  std::string count = network_channel_->count_endpoints(reader.get_string(info.size()));
  if (liveness_dial_) liveness_dial_->dial(reader.get_raw(reader.remaining()));
  return count;
}

void Handshake::start_trial(std::string_view endpoint_count) {
  state_ = State::Trying;
  const MaybeError failure =
      error_from([&] { network_channel_->connect(endpoint_count, !is_required(Link::Network)); });
  if (failure) try_step(State::SentTrial, [&]() -> std::string { throw Error(*failure); });
}

void Handshake::finish_trial() {
  bool has_arrived = false;
  const MaybeError failure = error_from([&] { has_arrived = network_channel_->has_reached_peer(); });
  if (!failure && !has_arrived) return;
  try_step(State::SentTrial, [&] { return failure ? throw Error(*failure) : std::string(); });
}

bool Handshake::finish_dialing() {
  if (liveness_dial_) link_.liveness.socket = liveness_dial_->poll();
  if (!link_.liveness.socket) return false;
  tune_tcp(link_.liveness.socket.get(), maker_.options.timeout);
  if (link_.kind == Link::Network) network_channel_->start(link_.liveness.socket);
  return true;
}

// Both ranks come to the same kind, since they decide from the two offers alone.
void Handshake::use_next_kind(const std::string& failure) {
  if (is_required(Link::Mapped)) fail(ErrorCode::NoPath, "a mapped link is required, but {}", failure);
  const bool has_failed = state_ != State::Offered;
  const std::string reason =
      link_.kind == Link::Mapped ? failure : fmt::format("{}, and RDMA failed: {}", link_.reason, failure);
  // A network link is a fallback only where mapping should have worked.
  const bool is_fallback = link_.is_fallback || (has_failed && link_.kind == Link::Mapped);
  liveness_dial_.reset();
  link_ = {Link::Network, reason, is_fallback};
  if (!untried_libraries_.empty() && !is_required(Link::Proxy)) {
    const RdmaLibrary& library = *untried_libraries_.front();
    untried_libraries_.erase(untried_libraries_.begin());
    return try_step(State::SentNetworkInfo, [&] { return open_network_link(library); });
  }
  if (!is_required(Link::Network)) return use_proxy();
  fail(ErrorCode::NoPath, "a network link is required, but {}",
       has_failed || is_required(Link::Proxy)
           ? failure
           : "the two ranks have no RDMA library in common that has a device and that TENSORFERRY_PATHS allows");
}

void Handshake::use_proxy() {
  link_.kind = Link::Proxy;
  link_.is_fallback = mine_.link != Link::Proxy;
  const MaybeError failure = error_from([this] {
    if (maker_.on_gpu) {
      if (mine_.link != Link::Proxy) maker_.take_inbox(peer_);  // It makes room.
      link_.staging_buffer = maker_.backend.allocate(round_up(maker_.group.message_bytes, kChunkGranularity));
    }
    auto channel = maker_.proxy().open();
    proxy_channel_ = channel.get();
    link_.channel = std::move(channel);
  });
  if (failure) give_up(State::SentProxyInfo, *failure);
  post(State::SentProxyInfo, kSucceeded, proxy_channel_->connection_info());
}

}  // namespace tensorferry::detail::moe
