#include "rdma/rdma_transport.h"

#include "rdma/channel.h"
#include "rdma/window_requests.h"
#include "transports/link_route.h"
#include "transports/network_listener.h"

namespace tensorferry::detail {
namespace {

// The connect request's entry, if the dialer can take a slower path.
constexpr const char* kHasFallback = "f";

class RdmaRoute final : public LinkRoute {
 public:
  RdmaRoute(std::shared_ptr<Requester> link, const RdmaLibrary& library, std::shared_ptr<const RdmaLanes> lanes,
            std::shared_ptr<WindowRequests> windows)
      : LinkRoute(std::move(link)), library_(library), lanes_(std::move(lanes)), windows_(std::move(windows)) {}

  std::string mechanism() const override { return lanes_->name; }
  bool has_rdma() const override { return lanes_->has_rdma; }
  MaybeError slowness() const override {
    return lanes_->is_slow ? MaybeError(library_.why_slow(*lanes_)) : std::nullopt;
  }

  Verdict admit_kernels(const Plan& /*plan*/) override {
    if (has_rdma()) return {};
    return {Verdict::Kind::Unsuited, fmt::format("kernels need RDMA, and it runs over {}", lanes_->name)};
  }
  std::shared_ptr<WindowRequests> window_requests() override { return windows_; }

 private:
  const RdmaLibrary& library_;
  std::shared_ptr<const RdmaLanes> lanes_;
  std::shared_ptr<WindowRequests> windows_;
};

void on_tried(const RdmaLibrary& library, Dial& dial, std::unique_ptr<RdmaChannel> channel, bool checksums) {
  const std::shared_ptr<const RdmaLanes> lanes = channel->lanes();
  // Our own TCP is faster than the library's.
  if (lanes->is_slow && dial.has_fallback()) return dial.fail(library.why_slow(*lanes), DialFailure::Lasting);
  const auto windows = std::make_shared<WindowRequests>(library);
  const LinkOptions options{checksums, channel.get(), windows};
  const std::shared_ptr<Requester> link = dial.open_link(std::move(channel), options);
  windows->use(link);
  dial.add_route(library.path, std::make_unique<RdmaRoute>(link, library, lanes, windows));
  dial.succeed();
}

}  // namespace

RdmaTransport::RdmaTransport(const Services& services, const Contact& self, const RdmaLibrary& library)
    : services_(services),
      self_(self),
      library_(library),
      context_(std::make_shared<RdmaContext>(services, library)),
      windows_(std::make_shared<WindowServer>(services, library)) {
  context_->set_tcp_address(self.outward.ip.empty() ? self.loopback.ip : self.outward.ip);
}

Verdict RdmaTransport::judge(Path /*path*/, const Contact& peer) const { return judge_network(self_, peer); }

void RdmaTransport::connect(Dial& dial) {
  if (const MaybeError error = context_->objection()) return dial.fail(*error, meaning_of_rdma_error(*error));
  const auto connected = [this, &dial](MessageSocket socket, bool checksums) {
    const auto untried = std::make_shared<std::unique_ptr<RdmaChannel>>();
    dial.keep(untried);
    const RdmaRailSet::Options options{RdmaContext::Side::Dialer, self_.host.same_host(dial.peer().host)};
    *untried = std::make_unique<RdmaChannel>(
        services_, *context_, options, std::move(socket),
        [&library = library_, &dial, &channel = *untried, checksums](const MaybeError& error, DialFailure meaning) {
          dial.guarded(
              [&] { error ? dial.fail(*error, meaning) : on_tried(library, dial, std::move(channel), checksums); });
        });
  };
  dial_network(dial, library_.path, services_, self_, connected, dial.has_fallback() ? kHasFallback : "");
}

void RdmaTransport::accept(IncomingLink link) {
  const bool checksums = accept_from_network(link, services_.config);
  // The library would do without ports that are down now for as long as it runs.
  MaybeError refusal = link.request.entries.of(library_.id) == kHasFallback ? context_->objection() : std::nullopt;
  if (refusal && refusal->code() != ErrorCode::System) refusal.reset();
  auto channel = std::make_unique<RdmaChannel>(
      services_, *context_, RdmaRailSet::Options{RdmaContext::Side::Acceptor, link.request.within_host, refusal},
      std::move(link.socket));
  const LinkOptions options{checksums, channel.get(), windows_->serve(link.responder)};
  link.responder->open(std::move(channel), std::move(link.on_lost), options);
}

void RdmaTransport::revoke(const RegionInfo& region) {
  context_->release(region);
  windows_->revoke(region);
}

void RdmaTransport::close() {
  context_->close();
  windows_->close();
}

}  // namespace tensorferry::detail
