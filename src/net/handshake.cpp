#include "net/handshake.h"

#include <sys/epoll.h>

#include <algorithm>

#include "base/wire.h"
#include "net/socket.h"

namespace tensorferry::detail {
namespace {

constexpr std::string_view kMagic = "TFRY";

Digest proof(const Secret& secret, std::string_view role, const Nonce& dialers, const Nonce& acceptors) {
  return hmac_sha256(secret, WireWriter().put_raw(role).put(dialers).put(acceptors).bytes());
}

// The acceptor's messages start with an outcome.
WireReader open_reply(const Message& message) {
  WireReader reader(message.bytes);
  const Outcome refusal = reader.get_outcome();
  if (refusal && refusal->code() == ErrorCode::System) fail(ErrorCode::System, "at the peer, {}", refusal->what());
  if (refusal) throw Error(*refusal);
  return reader;
}

void keep_rest(Message& message, const WireReader& reader) {
  message.bytes.erase(0, message.bytes.size() - reader.remaining());
}

}  // namespace

Dialer::Dialer(Loop& loop, UniqueFd socket, const Credentials& credentials, Message greeting, Callbacks callbacks)
    : socket_(std::move(socket)),
      credentials_(credentials),
      greeting_(std::move(greeting)),
      callbacks_(std::move(callbacks)),
      watch_(loop.watch(socket_.fd(), EPOLLIN | EPOLLOUT, [this] { on_event(); })) {}

void Dialer::on_event() {
  std::optional<Message> welcome;
  bool gone = false;
  const Outcome failure = attempt_to_connect(gone, [&] { welcome = advance(); });
  if (!failure && !welcome) return;
  watch_ = {};
  const Callbacks callbacks = std::move(callbacks_);
  if (failure) return callbacks.failed(*failure, gone);
  callbacks.connected(std::move(socket_), std::move(*welcome));
}

std::optional<Message> Dialer::advance() {
  if (stage_ == Stage::Hello) {
    WireWriter hello;
    if (!send(hello.put_raw(kMagic).put(kWireVersion).put(credentials_.incarnation).put(nonce_).bytes())) {
      return std::nullopt;
    }
    stage_ = Stage::Challenge;
  }
  while (std::optional<Message> message = socket_.receive()) {
    WireReader reader = open_reply(*message);
    if (stage_ == Stage::Welcome) {
      keep_rest(*message, reader);
      return message;
    }
    const auto theirs = reader.get<Nonce>();
    if (!equal_in_constant_time(reader.get<Digest>(), proof(credentials_.secret, "acceptor", nonce_, theirs))) {
      socket_.try_send(WireWriter().put(Digest{}).bytes());  // So that the peer logs it too.
      fail(ErrorCode::Refused, "the peer's secret is not the one in its metadata");
    }
    WireWriter answer;
    answer.put(proof(credentials_.secret, "dialer", nonce_, theirs)).put_raw(greeting_.bytes);
    if (!send(answer.bytes(), greeting_.file_numbers())) fail_connection(ENOBUFS);
    greeting_.files.clear();  // Their numbers are free for those of the welcome.
    stage_ = Stage::Welcome;
  }
  return std::nullopt;
}

// An acceptor that has hung up has said why.
bool Dialer::send(std::string_view bytes, std::span<const int> files) {
  try {
    return socket_.try_send(bytes, files);
  } catch (const Error&) {
    std::optional<Message> parting;
    attempt([&] { parting = socket_.receive(); });
    if (parting) open_reply(*parting);
    throw;
  }
}

Acceptor::Acceptor(Loop& loop, const Log& log, UniqueFd listener, const Credentials& credentials, Admit admit)
    : loop_(loop),
      credentials_(credentials),
      admit_(std::move(admit)),
      doorway_(loop, log, std::move(listener), std::bind_front(&Acceptor::make_room, this),
               std::bind_front(&Acceptor::greet, this)) {}

void Acceptor::send_welcome(MessageSocket& socket, std::string_view bytes, std::span<const int> files) {
  socket.send(WireWriter().put_outcome({}).put_raw(bytes).bytes(), files);
}

// A caller that has named this agent's incarnation keeps its place. Those that are dropped as Busy dial again.
bool Acceptor::make_room() {
  if (callers_.size() < Doorway::kMostCallers) return true;
  const auto silent =
      std::find_if(callers_.begin(), callers_.end(), [](const Caller& each) { return !each.expected_proof; });
  if (silent == callers_.end() || Clock::now() - silent->came_at < Doorway::kPatienceInCrowd) return false;
  drop(silent, {ErrorCode::Busy, "too many connections are waiting to prove themselves"});
  return true;
}

void Acceptor::greet(UniqueFd socket) {
  Callers fresh;  // It joins the others once nothing can fail any more.
  const auto caller = fresh.emplace(fresh.end(), std::move(socket));
  caller->timer = loop_.at(Clock::now() + Doorway::kPatience, [this, caller] {
    drop(caller, {ErrorCode::Busy, "the caller stayed silent during the handshake"});
  });
  caller->watch = loop_.watch(caller->socket.fd(), EPOLLIN, [this, caller] { on_event(caller); });
  callers_.splice(callers_.end(), fresh);
}

void Acceptor::on_event(Callers::iterator caller) {
  bool admitted = false;
  const Outcome failure = attempt([&] {
    while (std::optional<Message> message = caller->socket.receive()) {
      if (!caller->expected_proof) {
        challenge(*caller, message->bytes);
        continue;
      }
      WireReader reader(message->bytes);
      if (!equal_in_constant_time(reader.get<Digest>(), *caller->expected_proof)) {
        fail(ErrorCode::Refused, "the caller does not hold the agent's secret");
      }
      keep_rest(*message, reader);
      caller->watch = {};
      admit_(caller->socket, std::move(*message));
      admitted = true;
      return;
    }
  });
  if (failure) drop(caller, *failure);
  if (admitted) callers_.erase(caller);
}

void Acceptor::challenge(Caller& caller, std::string_view hello) const {
  WireReader reader(hello);
  if (reader.get_raw(kMagic.size()) != kMagic) fail(ErrorCode::Refused, "the caller is not a TensorFerry agent");
  if (const auto version = reader.get<uint32_t>(); version != kWireVersion) {
    fail(ErrorCode::Refused, "the caller speaks wire version {} and the listener {}", version, kWireVersion);
  }
  if (reader.get<uint64_t>() != credentials_.incarnation) {
    fail(ErrorCode::Stale, "the agent at this address has restarted; its new metadata is needed");
  }
  const auto theirs = reader.get<Nonce>();
  const auto ours = random_value<Nonce>();
  caller.expected_proof = proof(credentials_.secret, "dialer", theirs, ours);
  caller.socket.send(
      WireWriter().put_outcome({}).put(ours).put(proof(credentials_.secret, "acceptor", theirs, ours)).bytes());
}

void Acceptor::drop(Callers::iterator caller, const Error& reason) {
  doorway_.log_drop(reason);
  attempt([&] { caller->socket.try_send(WireWriter().put_outcome(reason).bytes()); });
  callers_.erase(caller);
}

}  // namespace tensorferry::detail
