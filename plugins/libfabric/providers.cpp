#include "providers.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace tensorferry::detail::libfabric {
namespace {

struct Wish {
  Provider provider;
  const char* name;
  const char* fabric = nullptr;
  uint64_t more_capabilities = 0;
  uint32_t oldest_version = 0;
};

// Before it, closing an endpoint of the fabric efa waits for its sends, and so for ever if the peer is frozen.
constexpr uint32_t kClosesAtOnce = FI_VERSION(2, 5);

// Best first. efa-direct is the card's own interface, which older cards lack. The fabric efa adds a protocol and
// buffers of its own to each endpoint. Other providers are left out: some hook the allocator, or tie registrations to
// one endpoint, and none has been tried.
constexpr std::array kWishes{Wish{Provider::Efa, "efa", "efa-direct", FI_HMEM},
                             Wish{Provider::Efa, "efa", "efa-direct"},
                             Wish{Provider::Efa, "efa", "efa", FI_HMEM, kClosesAtOnce},
                             Wish{Provider::Efa, "efa", "efa", 0, kClosesAtOnce},
                             Wish{Provider::Tcp, "tcp"},
                             Wish{Provider::SharedMemory, "shm"}};

// libfabric applies the variable too. This keeps it from falling to a provider that nobody asked for.
bool is_asked_for(const Wish& wish, const char* setting) {
  if (setting == nullptr) return wish.provider == Provider::Efa;
  const bool excludes = setting[0] == '^';
  return (fmt::format(",{},", setting + (excludes ? 1 : 0)).find(fmt::format(",{},", wish.name)) !=
          std::string::npos) != excludes;
}

Info copy_of(const Library& library, const fi_info* info) {
  Info copy(library.fi_dupinfo(info), library.fi_freeinfo);
  if (!copy) throw std::bad_alloc();
  return copy;
}

// They say what we can live with, and ask for no order of any kind.
Info datagram_hints(const Library& library) {
  Info hints = copy_of(library, nullptr);
  hints->caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->ep_attr->type = FI_EP_RDM;
  // With FI_MR_LOCAL, EFA opens no registration cache, which would hook the allocator.
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
  hints->domain_attr->threading = FI_THREAD_SAFE;  // Memory is registered away from the loop.
  // Or the provider would start a thread of its own.
  hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  return hints;
}

// Null if nothing matches.
Info query(const Library& library, const fi_info& hints, const char* own_address) {
  fi_info* found = nullptr;
  const int result =
      library.fi_getinfo(kApiVersion, own_address, nullptr, own_address != nullptr ? FI_SOURCE : 0, &hints, &found);
  if (result != -FI_ENODATA) library.check(result, "list its providers");
  return {result == 0 ? found : nullptr, library.fi_freeinfo};
}

Device device_of(const fi_info& info, Provider provider) {
  std::string name = info.domain_attr->name != nullptr ? info.domain_attr->name : "";
  if (name.ends_with("-rdm")) name.resize(name.rfind('-'));
  const fi_bus_attr* bus = provider == Provider::Efa && info.nic != nullptr ? info.nic->bus_attr : nullptr;
  if (bus == nullptr || bus->bus_type != FI_BUS_PCI) return {name, ""};
  const fi_pci_attr& pci = bus->attr.pci;
  return {name, fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id, pci.function_id)};
}

std::vector<Offer> offers_for(const Library& library, const Wish& wish, const Options& options) {
  const Info hints = datagram_hints(library);
  hints->caps |= wish.more_capabilities | (options.access == Access::Writes ? FI_WRITE | FI_REMOTE_WRITE : 0);
  hints->fabric_attr->prov_name = strdup(wish.name);  // fi_freeinfo() frees these two.
  if (wish.fabric != nullptr) hints->fabric_attr->name = strdup(wish.fabric);
  const Info found = query(library, *hints, wish.provider == Provider::Tcp ? options.tcp_address.c_str() : nullptr);
  std::vector<Offer> offers;
  for (const fi_info* info = found.get(); info != nullptr; info = info->next) {
    // A name such as "tcp;ofi_rxm" is another protocol on top of the provider.
    if (std::strcmp(info->fabric_attr->prov_name, wish.name) != 0) continue;
    if (wish.fabric != nullptr && std::strcmp(info->fabric_attr->name, wish.fabric) != 0) continue;
    Device device = device_of(*info, wish.provider);
    if (std::ranges::any_of(offers, [&](const Offer& each) { return each.device.name == device.name; })) continue;
    offers.push_back(
        {wish.provider, wish.fabric != nullptr ? wish.fabric : wish.name, std::move(device), copy_of(library, info)});
    if (wish.provider != Provider::Efa) break;
  }
  return offers;
}

}  // namespace

std::vector<Offer> find_offers(const Library& library, const Options& options) {
  const char* setting = std::getenv("FI_PROVIDER");
  for (const Wish& wish : kWishes) {
    if (!is_asked_for(wish, setting)) continue;
    std::vector<Offer> offers = offers_for(library, wish, options);
    if (offers.empty()) continue;
    if (library.version >= wish.oldest_version) return offers;
    fail({ErrorCode::NoPath, Reason::LibfabricMissing},
         "{} is older than {}.{}, which this EFA device needs; see TENSORFERRY_LIBFABRIC_LIBRARY", library.origin,
         FI_MAJOR(wish.oldest_version), FI_MINOR(wish.oldest_version));
  }
  const ErrorKind kind{ErrorCode::NoPath, Reason::NoLibfabricProvider};
  if (setting != nullptr) {
    fail(kind, "{} has no usable provider for FI_PROVIDER={}; unset it, or name efa (with an EFA device), tcp or shm",
         library.origin, setting);
  }
  fail(
      kind,
      "{} finds no EFA device; give the process one and a libfabric with the efa provider, or try the path without one "
      "by FI_PROVIDER=tcp",
      library.origin);
}

std::vector<std::string> providers_of_datagrams(const Library& library) {
  const SignalGuard guard;
  const Info found = query(library, *datagram_hints(library), nullptr);
  std::vector<std::string> names;
  for (const fi_info* info = found.get(); info != nullptr; info = info->next) {
    if (std::ranges::count(names, std::string(info->fabric_attr->prov_name)) == 0)
      names.emplace_back(info->fabric_attr->prov_name);
  }
  return names;
}

}  // namespace tensorferry::detail::libfabric
