#include "agent/server.h"

#include "net/tcp_stream.h"

namespace tensorferry::detail {
namespace {

std::vector<UniqueFd> open_tcp_listeners(const Config& config, Contact& self) {
  std::vector<UniqueFd> listeners;
  const std::string outward = config.bind.empty() ? outward_address() : "";
  const char* every_address = outward.find(':') == std::string::npos ? "0.0.0.0" : "::";
  Endpoint bound{config.bind.empty() ? every_address : resolve_bind_address(config.bind), config.port};
  listeners.push_back(listen_tcp(bound));
  if (bound.is_loopback()) {
    self.loopback = bound;
  } else if (is_wildcard(bound.ip)) {
    self.loopback = {"127.0.0.1", bound.port};
    self.outward = {config.bind.empty() ? outward : outward_address(), bound.port};
  } else {
    self.outward = bound;
    self.loopback = {"127.0.0.1", 0};
    listeners.push_back(listen_tcp(self.loopback));
  }
  return listeners;
}

}  // namespace

void Server::listen(const Config& config, Contact& self) {
  std::vector<UniqueFd> tcp;
  if (self.paths.contains(Path::Tcp)) tcp = open_tcp_listeners(config, self);
  const bool serves_host =
      self.paths.contains(Path::Local) || self.paths.contains(Path::Shm) || self.paths.contains(Path::CudaIpc);
  UniqueFd host = serves_host ? listen_unix(self.socket_name()) : UniqueFd();

  services_.loop.call([&] {
    const auto accept_on = [&](UniqueFd listener, Acceptor::Admit admit_link) {
      acceptors_.emplace_back(services_.loop, services_.log, std::move(listener), self.credentials,
                              std::move(admit_link));
    };
    if (host) accept_on(std::move(host), std::bind_front(&Server::admit_host_link, this));
    for (UniqueFd& listener : tcp) accept_on(std::move(listener), std::bind_front(&Server::admit_tcp_link, this));
  });
}

void Server::admit_host_link(MessageSocket& socket, Message greeting) {
  admit(Greeting::decode(greeting.bytes), [&](const std::shared_ptr<Responder>& responder, LostHandler on_lost) {
    auto guest = accept_host_link(services_, responder, socket, std::move(greeting), std::move(on_lost));
    const std::lock_guard lock(guests_mutex_);
    guests_.push_back(std::move(guest));
  });
}

void Server::admit_tcp_link(MessageSocket& socket, const Message& greeting) {
  admit(Greeting::decode(greeting.bytes), [&](const std::shared_ptr<Responder>& responder, LostHandler on_lost) {
    tune_tcp(socket.fd());
    Acceptor::send_welcome(socket, {}, {});
    responder->open(std::make_unique<TcpStream>(services_.loop, socket.release()), std::move(on_lost));
  });
}

void Server::admit(const Greeting& greeting, const Opener& open) {
  if (responders_.size() == kMaxIncomingLinks) {
    fail(ErrorCode::LimitExceeded, "an agent serves at most {} links", kMaxIncomingLinks);
  }
  auto responder = std::make_shared<Responder>(services_, inbox_, greeting);
  open(responder, [this, key = responder.get(), name = quote(greeting.name)](const Error& reason) {
    const bool ordinary = reason.code() == ErrorCode::PeerLost;
    services_.log(ordinary ? LogLevel::Debug : LogLevel::Warning, "the link from {} ended: {}", name, reason.what());
    responders_.erase(key);
    forget_departed_guests();
  });
  responders_.emplace(responder.get(), responder);
}

void Server::release_revoked_regions() {
  for (const auto& entry : responders_) entry.second->release_revoked_regions();
}

void Server::close() {
  acceptors_.clear();
  {
    const std::lock_guard lock(guests_mutex_);
    for (const auto& guest : guests_) guest->pins.close();
  }
  for (const auto& entry : std::exchange(responders_, {})) entry.second->close({ErrorCode::Released, "closed"});
}

std::optional<std::string> Server::who_pins(const RegionInfo& region) {
  const std::lock_guard lock(guests_mutex_);
  for (const auto& guest : guests_) {
    if (guest->pins.is_pinned(region) && !guest->has_ended()) return guest->name;
  }
  return std::nullopt;
}

void Server::forget_departed_guests() {
  const std::lock_guard lock(guests_mutex_);
  std::erase_if(guests_, [](const auto& guest) {
    return guest->link_closed && (!guest->pins.any_pinned() || guest->has_ended());
  });
}

}  // namespace tensorferry::detail
