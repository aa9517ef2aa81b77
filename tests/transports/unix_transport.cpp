// A whole transport in one file, which no other source mentions. Test builds contain it, and the conformance suite runs
// on its path `unix`: the request protocol over a Unix socket of its own. It depends on each kind of opaque entry.
#include "net/tcp_stream.h"
#include "transports/link_route.h"
#include "transports/transport.h"

namespace tensorferry::detail {
namespace {

constexpr TransportId kUnixId{60000};
constexpr Path kUnixPath{200};

// Stands for the key that a NIC gives for a registration.
std::string key_of(std::string_view socket_name, const RegionInfo& region) {
  return fmt::format("{}/{}", socket_name, region.generation);
}

class UnixRoute final : public LinkRoute {
 public:
  UnixRoute(std::shared_ptr<Requester> link, const Contact& peer) : LinkRoute(std::move(link)), peer_(peer) {}

  Verdict admit(const Plan& plan) override {
    for (const RegionRef& region : plan.remote_regions) {
      if (region->descriptions.of(kUnixId) != key_of(peer_.descriptions.of(kUnixId), *region)) {
        return {Verdict::Kind::Rejected, "the peer's metadata has no key for the region"};
      }
    }
    return {};
  }

 private:
  const Contact& peer_;
};

class UnixTransport final : public Transport {
 public:
  UnixTransport(const Services& services, const Contact& self) : services_(services), self_(self) {}

  std::string describe() const override { return socket_name_; }
  std::string describe_region(const RegionRecord& region) const override { return key_of(socket_name_, region); }

  std::vector<UniqueFd> open_listeners() override {
    std::vector<UniqueFd> listeners;
    listeners.push_back(listen_unix(socket_name_));
    return listeners;
  }

  Verdict judge(Path /*path*/, const Contact& peer) const override {
    if (self_.host.same_network(peer.host)) return {};
    return {Verdict::Kind::Unsuited, "the peer is in another network namespace"};
  }

  void connect(Dial& dial) override {
    const std::string name(dial.peer().descriptions.of(kUnixId));
    const auto connected = [this, &dial](size_t /*address*/, MessageSocket socket, const Message& /*reply*/) {
      dial.add_route(kUnixPath, std::make_unique<UnixRoute>(dial.open_link(stream_over(socket), {}), dial.peer()));
      dial.succeed();
    };
    const auto failed = [&dial](const Error& error, bool peer_is_gone) {
      dial.fail(error, peer_is_gone ? DialFailure::PeerGone : DialFailure::Abort);
    };
    dial.shake_hands({{{"", [name] { return connect_unix(name); }}}, connected, failed, name});
  }

  void accept(IncomingLink link) override {
    if (link.request.entries.of(kUnixId) != socket_name_) fail(ErrorCode::Refused, "the request names another socket");
    Acceptor::send_connect_reply(link.socket, {}, {});
    link.responder->open(stream_over(link.socket), std::move(link.on_lost));
  }

 private:
  std::unique_ptr<ByteStream> stream_over(MessageSocket& socket) const {
    return std::make_unique<TcpStream>(services_.loop, socket.release(), services_.config.timeout);
  }

  const Services& services_;
  const Contact& self_;
  const std::string socket_name_ = fmt::format("tensorferry-unix-{:016x}", random_value<uint64_t>());
};

// Its rank lies between those of nvlink_fabric and libfabric, although its numbers are the highest.
const TransportRegistration kUnixTransport({.id = kUnixId,
                                            .paths = {{kUnixPath, "unix", 370, true}},
                                            .make = make_transport<UnixTransport>});

}  // namespace
}  // namespace tensorferry::detail
