// The library's entry points, and what the provider offers.
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "objects.h"

namespace fake_efa {
namespace {

constexpr int kMemoryModes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

struct Info : fi_info {
  fi_tx_attr transmit;
  fi_rx_attr receive;
  fi_ep_attr endpoint;
  fi_domain_attr domain;
  fi_fabric_attr fabric;
  fid_nic card;
  fi_bus_attr bus;
};

bool allows(const char* wanted, const char* name) { return wanted == nullptr || std::strcmp(wanted, name) == 0; }

bool can_meet(const fi_info& hints) {
  const int modes = kMemoryModes | ((hints.caps & FI_HMEM) != 0 ? FI_MR_HMEM : 0);
  return allows(hints.fabric_attr->prov_name, "efa") && allows(hints.fabric_attr->name, "efa-direct") &&
         hints.ep_attr->type == FI_EP_RDM && (hints.mode & FI_CONTEXT2) != 0 &&
         (hints.domain_attr->mr_mode & modes) == modes && (hints.tx_attr->msg_order | hints.rx_attr->msg_order) == 0 &&
         (hints.caps & (FI_TAGGED | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV)) == 0;
}

fi_info* offer_on(const std::string& port, const fi_info& hints) {
  const std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context(open_port(port), ucp_cleanup);
  if (!context) return nullptr;
  ucp_context_attr_t attributes{};
  ucp_context_query(context.get(), &attributes);
  const bool has_vram = (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0 &&
                        !context->fabric->refuses(fake_ucx::Refusal::GpuDirect);
  if ((hints.caps & FI_HMEM) != 0 && !has_vram) return nullptr;
  auto* info = static_cast<Info*>(fi_dupinfo(nullptr));
  info->caps = hints.caps;
  info->mode = FI_CONTEXT2;
  info->transmit.size = info->receive.size = 4096;
  info->endpoint.type = FI_EP_RDM;
  info->endpoint.max_msg_size = kLongestOneSided;
  info->domain.name = strdup((port.substr(0, port.find(':')) + "-rdm").c_str());
  info->domain.mr_mode = kMemoryModes | ((hints.caps & FI_HMEM) != 0 ? FI_MR_HMEM : 0);
  info->fabric.prov_name = strdup("efa");
  info->fabric.name = strdup("efa-direct");
  info->bus.bus_type = FI_BUS_PCI;
  info->bus.attr.pci = {0xfffe, static_cast<uint8_t>(context->port_number), 0, 0};
  return info;
}

int open_events(fid_fabric* /*fabric*/, fi_eq_attr* /*attributes*/, fid_eq** made, void* /*context*/) {
  static fi_ops_eq calls = [] {
    fi_ops_eq table{};
    table.read = [](fid_eq*, uint32_t*, void*, size_t, uint64_t) -> ssize_t { return -FI_EAGAIN; };
    return table;
  }();
  *made = new fid_eq{{FI_CLASS_EQ, nullptr, deleting_ops<fid_eq>()}, &calls};
  return 0;
}

}  // namespace
}  // namespace fake_efa

uint32_t fi_version() { return FI_VERSION(2, 1); }

const char* fi_strerror(int code) { return std::strerror(code); }

fi_info* fi_dupinfo(const fi_info* original) {
  auto* info =
      original != nullptr ? new fake_efa::Info(*static_cast<const fake_efa::Info*>(original)) : new fake_efa::Info{};
  info->next = nullptr;
  info->tx_attr = &info->transmit;
  info->rx_attr = &info->receive;
  info->ep_attr = &info->endpoint;
  info->domain_attr = &info->domain;
  info->fabric_attr = &info->fabric;
  info->nic = &info->card;
  info->card.bus_attr = &info->bus;
  for (char** text : {&info->domain.name, &info->fabric.name, &info->fabric.prov_name}) {
    if (*text != nullptr) *text = strdup(*text);
  }
  return info;
}

void fi_freeinfo(fi_info* info) {
  while (info != nullptr) {
    const std::unique_ptr<fake_efa::Info> owned(static_cast<fake_efa::Info*>(info));
    for (char* text : {owned->domain.name, owned->fabric.name, owned->fabric.prov_name}) std::free(text);
    info = owned->next;
  }
}

int fi_getinfo(uint32_t /*version*/, const char* /*node*/, const char* /*service*/, uint64_t /*flags*/,
               const fi_info* hints, fi_info** found) {
  *found = nullptr;
  const char* devices = std::getenv("UCX_NET_DEVICES");
  std::istringstream ports(devices != nullptr && fake_efa::can_meet(*hints) ? devices : "");
  fi_info** last = found;
  for (std::string port; std::getline(ports, port, ',');) {
    *last = fake_efa::offer_on(port, *hints);
    if (*last != nullptr) last = &(*last)->next;
  }
  return *found != nullptr ? 0 : -FI_ENODATA;
}

int fi_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** fabric, void* /*context*/) {
  static fi_ops_fabric calls = [] {
    fi_ops_fabric table{};
    table.domain = fake_efa::open_domain;
    table.eq_open = fake_efa::open_events;
    return table;
  }();
  *fabric = new fid_fabric{{FI_CLASS_FABRIC, nullptr, fake_efa::deleting_ops<fid_fabric>()}, &calls, 0};
  return 0;
}
