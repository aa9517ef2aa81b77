// The RDMA protocol over libfabric, for EFA.
#include "transports/libfabric/libfabric_transport.h"

#include <algorithm>
#include <cstdlib>

#include "rdma/rdma_transport.h"
#include "transports/libfabric/efa_cards.h"
#include "transports/libfabric/plugin.h"

namespace tensorferry::detail {
namespace {

std::vector<RdmaNic> start_libfabric_nics(const NicRequest& request);

Error why_libfabric_is_slow(const RdmaLanes& lanes) {
  return make_error({ErrorCode::SlowPath, Reason::NoLibfabricProvider},
                    "libfabric runs over {}, not over EFA (see FI_PROVIDER)", lanes.name);
}

constexpr RdmaLibrary kLibfabric{.id = TransportId{5},
                                 .path = Path::Libfabric,
                                 .name = "libfabric",
                                 .failed = Reason::LibfabricFailed,
                                 .silent = Reason::LibfabricFailed,
                                 .pairs_in_order = false,
                                 .objection = [](const Config&) { return MaybeError(); },
                                 .start_nics = start_libfabric_nics,
                                 .why_slow = why_libfabric_is_slow};

// libfabric opens the cards once for the process and never closes them, so the first use counts for good.
constinit ForkClaims libfabric_claims;
constinit std::once_flag is_libfabric_claimed;

const libfabric::Plugin& load_libfabric_plugin() {
  const std::shared_ptr<void> claim = libfabric_claims.claim(kLibfabric);
  const void* entry = load_rdma_plugin("libfabric", libfabric::kEntryName);
  std::call_once(is_libfabric_claimed, [&claim] { per_process<std::shared_ptr<void>>() = claim; });
  return *static_cast<const libfabric::Plugin*>(entry);
}

std::vector<RdmaNic> open_nearest_devices(const libfabric::Options& options, const std::vector<Gpu*>& gpus,
                                          size_t most) {
  require_room_to_start(kLibfabric.name);
  const libfabric::Plugin& plugin = load_libfabric_plugin();
  std::vector<libfabric::Device> devices;
  if (const MaybeError failure = plugin.list_devices(options, devices)) throw Error(*failure);
  std::vector<std::string> card_addresses(devices.size());
  std::vector<std::string> gpu_addresses(gpus.size());
  std::ranges::transform(devices, card_addresses.begin(), &libfabric::Device::pci_address);
  std::ranges::transform(gpus, gpu_addresses.begin(), &Gpu::pci_address);

  std::vector<RdmaNic> started;
  MaybeError last_failure;
  for (const ChosenCard& chosen : choose_efa_cards(card_addresses, gpu_addresses, most)) {
    const libfabric::Device& device = devices[chosen.card];
    const bool is_card = !device.pci_address.empty();
    // One queue pair fills a card, since EFA spreads its packets over many routes.
    RdmaNic nic{.port = is_card ? device.name : "", .devices = device.name, .queues = 1, .pins_memory = is_card};
    for (const size_t gpu : chosen.gpus) nic.gpus.push_back(gpus[gpu]);
    const MaybeError failure = plugin.open(options, device, nic.context);
    if (failure && failure->code() == ErrorCode::System) throw Error(*failure);
    failure ? void(last_failure = failure) : started.push_back(std::move(nic));
  }
  if (started.empty()) throw Error(last_failure.value());
  return started;
}

std::vector<RdmaNic> start_libfabric_nics(const NicRequest& request) {
  return open_nearest_devices({request.config.libfabric_library, request.tcp_address, request.access}, request.gpus,
                              kMostNics);
}

bool is_libfabric_wanted(const Config& config) {
  if (!config.paths.empty() || std::getenv("FI_PROVIDER") != nullptr) return true;
  return std::ranges::any_of(rdma_ports(), [](const RdmaPort& port) { return port.can_open && is_efa(port); });
}

class LibfabricTransport final : public RdmaTransport {
 public:
  LibfabricTransport(const Services& services, const Contact& self)
      : RdmaTransport(services, self, kLibfabric), is_wanted_(is_libfabric_wanted(services.config)) {}

  // Most machines have no EFA, and taking another path there is no fallback.
  Verdict judge(Path path, const Contact& peer) const override {
    if (is_wanted_) return RdmaTransport::judge(path, peer);
    return {Verdict::Kind::Unsuited, "this process has access to no EFA device", Reason::NoLibfabricProvider};
  }

 private:
  const bool is_wanted_;
};

const TransportRegistration kLibfabricTransport(
    {.id = kLibfabric.id,
     .paths = {{.path = kLibfabric.path, .name = "libfabric", .rank = 390, .reaches_vram = true}},
     .uses_network_listener = true,
     .make = make_transport<LibfabricTransport>});

}  // namespace

const RdmaLibrary* wanted_libfabric(const Config& config) {
  return is_libfabric_wanted(config) ? &kLibfabric : nullptr;
}

MaybeError why_no_libfabric(const Config& config) {
  return error_from([&] { open_nearest_devices({config.libfabric_library, "127.0.0.1"}, {}, 1); });
}

rdma::Installation find_libfabric(const Config& config, std::vector<std::string>& providers) {
  rdma::Installation found;
  if (const MaybeError failure = load_libfabric_plugin().find_installation(config.libfabric_library, found, providers))
    throw Error(*failure);
  return found;
}

}  // namespace tensorferry::detail
