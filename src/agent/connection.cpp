#include "agent/connection.h"

#include "net/tcp_stream.h"
#include "paths/cuda_ipc/cuda_ipc_route.h"
#include "paths/local/local_route.h"
#include "paths/shm/shm_route.h"
#include "paths/tcp/tcp_route.h"
#include "paths/ucx/ucx_route.h"

namespace tensorferry::detail {
namespace {

using Kind = Verdict::Kind;

constexpr std::array kHostPaths{Path::Local, Path::CudaIpc, Path::Shm};

void append_reason(std::string& reasons, Path path, const std::string& reason) {
  reasons += fmt::format("{}{}: {}", reasons.empty() ? "" : "; ", to_string(path), reason);
}

// A peer that is only slow must not end up on TCP for good, so these end the attempt instead of rejecting a path.
bool may_pass(const Error& error) { return error.code() == ErrorCode::Timeout || error.code() == ErrorCode::PeerLost; }

}  // namespace

Connection::Connection(const Reach& reach, const Contact& remote, Greeting greeting, Events events)
    : reach_(reach),
      services_(reach.services),
      self_(reach.self),
      remote_(remote),
      greeting_(std::move(greeting)),
      events_(std::move(events)) {
  greeting_.within_host = self_.host.same_host(remote_.host);
  for (const Path path : kPathsFastestFirst) candidate(path).verdict = first_look(path);
}

Verdict Connection::first_look(Path path) const {
  const bool same_process = self_.host.same_process(remote_.host);
  if (!self_.paths.contains(path)) return {Kind::Unsuited, "it is not among this agent's allowed paths"};
  if (path == Path::Local && !same_process) return {Kind::Unsuited, "the peer is another process"};
  if (path == Path::CudaIpc && same_process) return {Kind::Unsuited, "the peer is in this process"};
  const bool within_host = std::count(kHostPaths.begin(), kHostPaths.end(), path) > 0;
  if (within_host && !self_.host.same_host(remote_.host)) return {Kind::Unsuited, "the peer is on another host"};
  if (!remote_.paths.contains(path)) return {Kind::Rejected, "it is not among the peer's allowed paths"};
  if (self_.host.same_network(remote_.host) || (within_host && reach_.directory)) return {};
  if (within_host) return {Kind::Rejected, "the peer is in another network namespace (see TENSORFERRY_SOCKET_DIR)"};
  if (remote_.outward.ip.empty()) return {Kind::Rejected, "the peer listens on loopback only (see TENSORFERRY_BIND)"};
  return {};
}

void Connection::reject(std::span<const Path> paths, const Error& reason) {
  for (const Path path : paths) {
    if (worth_trying(path)) candidate(path) = {{Kind::Rejected, reason.what()}, nullptr};
  }
}

void Connection::open() {
  if (std::any_of(kHostPaths.begin(), kHostPaths.end(), [this](Path path) { return worth_trying(path); })) {
    return dial_host();
  }
  dial_ucx();
}

void Connection::dial(const std::function<UniqueFd()>& connect, Message greeting,
                      std::function<void(MessageSocket, Message)> connected,
                      const std::function<void(const Error&, bool)>& failed) {
  const auto open_link = [connected = std::move(connected), failed](MessageSocket socket, Message welcome) {
    if (const Outcome failure = attempt([&] { connected(std::move(socket), std::move(welcome)); })) {
      failed(*failure, false);
    }
  };
  try {
    dialer_ = std::make_unique<Dialer>(services_.loop, connect(), remote_.credentials, std::move(greeting),
                                       services_.config.timeout, Dialer::Callbacks{open_link, failed});
  } catch (const Error& error) {
    failed(error, proves_peer_gone(error));
  }
}

void Connection::dial_host() {
  const auto connect = [this] {
    const std::string name = remote_.socket_name();
    return self_.host.same_network(remote_.host) ? connect_unix(name) : reach_.directory->connect(name);
  };
  dial(
      connect, HostLink::greeting(greeting_),
      [this](MessageSocket socket, Message welcome) {
        open_host_routes(std::move(socket), std::move(welcome));
        dial_ucx();
      },
      [this](const Error& error, bool gone) {
        if (gone || may_pass(error)) return lose(error, gone);
        reject(kHostPaths, error);
        dial_ucx();
      });
}

void Connection::open_host_routes(MessageSocket socket, Message welcome) {
  host_ = std::make_unique<HostLink>(
      services_, new_requester(), std::move(socket), std::move(welcome),
      [this](const Error& reason) { lose(reason, false); }, events_.changed);
  if (worth_trying(Path::Local)) candidate(Path::Local).route = make_local_route(*host_);
  if (worth_trying(Path::CudaIpc)) candidate(Path::CudaIpc).route = make_cuda_ipc_route(*host_);
  if (worth_trying(Path::Shm)) candidate(Path::Shm).route = make_shm_route(*host_);
}

bool Connection::still_needed(Path path) {
  for (const Path faster : {Path::Shm, Path::Ucx}) {
    if (!candidate(faster).route || candidate(path).verdict.kind == Kind::Unsuited) continue;
    candidate(path).verdict = {Kind::Unsuited,
                               fmt::format("not needed: {} carries every kind of memory", to_string(faster))};
  }
  return worth_trying(path);
}

void Connection::dial_network(Path path, std::function<void(MessageSocket, bool checksums)> connected) {
  const Endpoint& endpoint = self_.host.same_network(remote_.host) ? remote_.loopback : remote_.outward;
  greeting_.for_ucx = path == Path::Ucx;
  dial([&] { return connect_tcp(endpoint); }, Message{greeting_.encode(), {}},
       [this, connected = std::move(connected)](MessageSocket socket, const Message& welcome) {
         connected(std::move(socket), WireReader(welcome.bytes).get_flag() || greeting_.checksums);
       },
       [this, path, &endpoint](const Error& error, bool gone) {
         lose(make_error(error.code(), "{} to {}: {}", to_string(path), endpoint.to_string(), error.what()), gone);
       });
}

void Connection::open_network_link(std::unique_ptr<ByteStream> stream, LinkOptions options) {
  network_ = new_requester();
  network_->open(
      std::move(stream), [this](const Error& reason) { lose(reason, false); }, options);
}

void Connection::dial_ucx() {
  if (const Outcome objection = still_needed(Path::Ucx) ? reach_.ucx.objection() : std::nullopt) {
    reject(std::array{Path::Ucx}, *objection);
  }
  if (!worth_trying(Path::Ucx)) return dial_tcp();
  dial_network(Path::Ucx, [this](MessageSocket socket, bool checksums) {
    untried_ucx_ = std::make_unique<UcxChannel>(
        services_, reach_.ucx, UcxHub::Side::Dialer, greeting_.within_host, std::move(socket),
        [this, checksums](const Outcome& failure) { on_ucx_tried(failure, checksums); });
  });
}

void Connection::on_ucx_tried(const Outcome& failure, bool checksums) {
  const auto self = shared_from_this();
  std::unique_ptr<UcxChannel> channel = std::move(untried_ucx_);
  if (failure && may_pass(*failure)) return lose(*failure, false);
  const UcxTransport transport = channel->transport();
  if (failure || (transport.is_slow && worth_trying(Path::Tcp))) {  // Our own TCP is the faster one.
    reject(std::array{Path::Ucx}, failure.value_or(Error(ErrorCode::SlowPath, why_slow(transport))));
    return dial_tcp();
  }
  const LinkOptions options{checksums, channel.get()};
  open_network_link(std::move(channel), options);
  candidate(Path::Ucx).route = make_ucx_route(network_, transport);
  dial_tcp();
}

void Connection::dial_tcp() {
  if (!still_needed(Path::Tcp)) return become_ready();
  dial_network(Path::Tcp, [this](MessageSocket socket, bool checksums) {
    auto stream = std::make_unique<TcpStream>(services_.loop, socket.release(), services_.config.timeout);
    open_network_link(std::move(stream), {checksums});
    candidate(Path::Tcp).route = make_tcp_route(network_);
    become_ready();
  });
}

void Connection::become_ready() {
  if (host_ || network_) {
    stage_ = Stage::Ready;
    return Task(events_.changed)();
  }
  std::string reasons;
  for (const Path path : kPathsFastestFirst) append_reason(reasons, path, candidate(path).verdict.reason);
  lose(make_error(ErrorCode::NoPath, "no path reaches the peer ({})", reasons), false);
}

std::shared_ptr<Requester> Connection::new_requester() const {
  auto requester = std::make_shared<Requester>(services_);
  requester->on_notice_ack = events_.notice_ack;
  return requester;
}

void Connection::lose(const Error& reason, bool gone) {
  if (stage_ == Stage::Closed) return;
  const auto self = shared_from_this();
  stage_ = Stage::Closed;
  reject(kPathsFastestFirst, reason);
  events_.lost(reason, gone);
  close(reason);
}

void Connection::close(const Error& reason) {
  stage_ = Stage::Closed;
  reject(kPathsFastestFirst, reason);
  dialer_.reset();
  if (const auto host = std::move(host_)) host->requester->close(reason);
  untried_ucx_.reset();
  if (const auto network = std::move(network_)) network->close(reason);
}

std::optional<Connection::Choice> Connection::choose(const Plan& plan) {
  if (stage_ != Stage::Ready) return std::nullopt;
  Choice choice;
  choice.link = host_ ? host_->requester : network_;
  std::array<Verdict, kPathsFastestFirst.size()> verdicts;
  for (const Path path : kPathsFastestFirst) {
    const Candidate& option = candidate(path);
    if (path == Path::CudaIpc && cuda_ipc_mismatch(plan) != nullptr) continue;
    if (!option.route && option.verdict.kind == Kind::Unsuited) continue;
    Verdict verdict;
    if (const Outcome failure = attempt([&] { verdict = option.route ? option.route->admit(plan) : option.verdict; })) {
      if (failure->code() != ErrorCode::Stale) throw Error(*failure);
      return Choice{path, nullptr, std::nullopt, failure, choice.link};
    }
    if (verdict.kind == Kind::Pending) return std::nullopt;
    if (verdict.kind == Kind::Usable) {
      choice.path = path;
      choice.route = option.route.get();
      if (const auto slowness = option.route->slowness()) choice.passed_over = PathReport{path, true, *slowness};
      return choice;
    }
    if (!choice.passed_over) choice.passed_over = PathReport{path, false, verdict.reason};
    verdicts.at(static_cast<size_t>(path)) = std::move(verdict);
  }
  std::string reasons;
  for (const Path path : kPathsFastestFirst) {
    const std::string& reason =
        candidate(path).route ? verdicts.at(static_cast<size_t>(path)).reason : candidate(path).verdict.reason;
    append_reason(reasons, path, reason.empty() ? cuda_ipc_mismatch(plan) : reason);
  }
  fail(ErrorCode::NoPath, "no allowed path can carry it ({})", reasons);
}

std::optional<std::vector<PathReport>> Connection::probe(std::span<const RegionRef> remote_regions) {
  if (stage_ == Stage::Dialing) return std::nullopt;
  std::vector<PathReport> reports;
  for (const Path path : kPathsFastestFirst) {
    const Candidate& option = candidate(path);
    Verdict verdict = option.route ? option.route->probe(remote_regions) : option.verdict;
    if (verdict.kind == Kind::Pending) return std::nullopt;
    const auto slowness = option.route ? option.route->slowness() : std::nullopt;
    reports.push_back({path, verdict.kind == Kind::Usable, slowness.value_or(verdict.reason),
                       option.route ? option.route->transport() : std::string(), slowness.has_value()});
  }
  return reports;
}

Requester* Connection::notice_link() const {
  if (stage_ != Stage::Ready) return nullptr;
  return host_ ? host_->requester.get() : network_.get();
}

}  // namespace tensorferry::detail
