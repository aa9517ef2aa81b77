// The RDMA protocol over UCX, for InfiniBand and RoCE.
#include "transports/ucx/ucx_transport.h"

#include <algorithm>
#include <cstdlib>

#include "net/socket.h"
#include "platform/topology.h"
#include "rdma/rdma_transport.h"
#include "transports/ucx/plugin.h"
#include "transports/ucx/ucx_nics.h"

namespace tensorferry::detail {
namespace {

constexpr size_t kDescriptorsToSearch = 2;

MaybeError objection_to_ucx(const Config& config);
std::vector<RdmaNic> start_ucx_nics(const NicRequest& request);

Error why_ucx_is_slow(const RdmaLanes& lanes) {
  return make_error({ErrorCode::SlowPath, Reason::UcxChoseTcp},
                    "UCX found no RDMA or shared memory to the peer and chose {} (see UCX_TLS and UCX_NET_DEVICES)",
                    lanes.name);
}

constexpr RdmaLibrary kUcx{.id = TransportId{2},
                           .path = Path::Ucx,
                           .name = "UCX",
                           .failed = Reason::UcxFailed,
                           .silent = Reason::UcxSilent,
                           .pairs_in_order = true,
                           .objection = objection_to_ucx,
                           .start_nics = start_ucx_nics,
                           .why_slow = why_ucx_is_slow};

// UCX has one thread and one epoll descriptor for all its contexts. A child of a process with a context lacks the
// first and shares the second, so UCX would hang there and disturb the parent.
constinit ForkClaims ucx_claims;

const ucx::Plugin& load_ucx_plugin() {
  return *static_cast<const ucx::Plugin*>(load_rdma_plugin("ucx", ucx::kEntryName));
}

std::shared_ptr<rdma::Context> start_ucx(ucx::Options options) {
  options.claim = ucx_claims.claim(kUcx);
  std::shared_ptr<rdma::Context> context;
  if (const MaybeError failure = load_ucx_plugin().open(options, context)) throw Error(*failure);
  return context;
}

MaybeError objection_to_ucx(const Config& config) {
  if (!config.paths.empty() || std::getenv("UCX_TLS") != nullptr) return std::nullopt;
  return error_from([] {
    require_spare_descriptors(kUcx.name, kDescriptorsToSearch);
    const std::vector<RdmaPort> ports = rdma_ports();
    if (std::ranges::any_of(ports, &RdmaPort::is_usable)) return;
    const bool are_down = std::ranges::any_of(ports, &RdmaPort::can_open);
    fail({are_down ? ErrorCode::System : ErrorCode::NoPath, Reason::NoRdmaPort},
         "this process has access to no active RDMA port");
  });
}

void start_ucx_nic(const NicRequest& request, RdmaNic& nic) {
  require_room_to_start(kUcx.name);
  // A setting that names no single port may leave UCX several. Writes keep to one, which WriteQueue relies on.
  const bool spreads = nic.port.empty() && request.access == rdma::Access::Reads;
  nic.context = start_ucx({request.config.ucx_library, nic.devices, spreads ? 2U : 1U, request.access});
  nic.pins_memory = std::ranges::any_of(
      rdma_ports(), [&](const RdmaPort& port) { return port.is_usable() && nic.context->has_device(port.name); });
}

// The NICs whose ports UCX can drive, or else one for its other transports.
std::vector<RdmaNic> start_ucx_nics(const NicRequest& request) {
  const std::string interface = interface_with(request.tcp_address);
  std::vector<RdmaNic> started;
  std::optional<RdmaNic> without_port;
  MaybeError last_failure;
  for (RdmaNic& nic : choose_ucx_nics(request.gpus, interface.empty() ? "lo" : interface)) {
    if (const MaybeError failure = error_from([&] { start_ucx_nic(request, nic); })) {
      if (failure->code() == ErrorCode::System) throw Error(*failure);
      last_failure = failure;
    } else if (!nic.port.empty() && nic.context->has_device(nic.port)) {
      started.push_back(std::move(nic));
    } else if (!without_port) {
      without_port = RdmaNic{"", nic.devices, 1, {}, nic.context, nic.pins_memory};
    }
  }
  if (started.empty() && without_port) started.push_back(std::move(*without_port));
  if (started.empty()) throw Error(last_failure.value());
  return started;
}

class UcxTransport final : public RdmaTransport {
 public:
  UcxTransport(const Services& services, const Contact& self) : RdmaTransport(services, self, kUcx) {}
};

const TransportRegistration kUcxTransport(
    {.id = kUcx.id,
     .paths = {{.path = kUcx.path, .name = "ucx", .rank = 400, .reaches_vram = true}},
     .uses_network_listener = true,
     .make = make_transport<UcxTransport>});

}  // namespace

const RdmaLibrary& ucx_library() { return kUcx; }

MaybeError why_no_ucx(const Config& config) {
  return error_from([&] { start_ucx({config.ucx_library, choose_ucx_nics({}, "lo").front().devices}); });
}

rdma::Installation find_ucx(const Config& config) {
  const std::shared_ptr<void> claim = ucx_claims.claim(kUcx);
  rdma::Installation found;
  if (const MaybeError failure = load_ucx_plugin().find_installation(config.ucx_library, found)) throw Error(*failure);
  return found;
}

}  // namespace tensorferry::detail
