#include "paths/ucx/hub.h"

#include <cstdlib>

#include "net/socket.h"
#include "platform/plugin.h"
#include "platform/topology.h"

namespace tensorferry::detail {
namespace {

std::shared_ptr<ucx::Context> start_ucx(const ucx::Options& options) {
  std::shared_ptr<ucx::Context> context;
  Outcome failure;
  reinterpret_cast<ucx::Entry>(find_in_plugin("ucx", ucx::kEntryName))(options, context, failure);
  if (failure) throw Error(*failure);
  return context;
}

std::shared_ptr<ucx::Context> open_context(const Services& services, const std::string& tcp_address) {
  std::vector<std::string> gpus;
  for (const Gpu* gpu : services.registry.gpus()) gpus.push_back(gpu->pci_address());
  const std::vector<std::string> ports = nearest_rdma_ports(gpus);
  const std::string interface = interface_with(tcp_address);
  ucx::Options options{services.config.ucx_library, interface.empty() ? "lo" : interface,
                       static_cast<unsigned>(ports.size())};
  for (const std::string& port : ports) options.devices += "," + port;

  auto context = start_ucx(options);
  services.log(LogLevel::Info, "started {}, suggesting the devices {}", context->origin(), options.devices);
  return context;
}

}  // namespace

Outcome ucx_objection(const Config& config) {
  return attempt([&] { start_ucx({config.ucx_library, "lo", 0}); });
}

Outcome UcxHub::objection() const {
  const bool asked_for = !services_.config.paths.empty() || std::getenv("UCX_TLS") != nullptr;
  if (asked_for || registrations_ || !nearest_rdma_ports({}).empty()) return std::nullopt;
  return Error(ErrorCode::NoPath, "this process has access to no active RDMA port");
}

Loop::Subscription UcxHub::find_port(Side side, bool within_host, Opened opened) {
  auto waiter = std::make_shared<Opened>(std::move(opened));
  services_.chores.post([self = shared_from_this(), side, within_host, weak = std::weak_ptr(waiter)] {
    if (weak.expired()) return;
    Found found;
    const Outcome failure = attempt([&] { found = self->make_port(side, within_host); });
    self->services_.loop.post([self, side, weak, failure, found = std::move(found)] {
      if (self->closed_) return;
      std::shared_ptr<UcxPort> port;
      const Outcome outcome = failure ? failure : attempt([&] { port = self->open_port(side, found); });
      if (const auto tell = weak.lock()) (*tell)(outcome, port);
    });
  });
  return Loop::Subscription([waiter] {});
}

UcxHub::Found UcxHub::make_port(Side side, bool within_host) {
  if (!context_) {
    context_ = open_context(services_, tcp_address_);
    has_shared_memory_ = context_->has_shared_memory();
  }
  Found found{context_, nullptr, !(within_host && has_shared_memory_)};
  bool& has_common = has_made_common_.at(static_cast<size_t>(side));
  if (!found.is_common || !has_common) found.port = std::make_shared<UcxPort>(services_.loop, *context_);
  has_common |= found.is_common;
  return found;
}

std::shared_ptr<UcxPort> UcxHub::open_port(Side side, const Found& found) {
  if (!registrations_) {
    handles_vram_ = found.context->handles_vram();
    registrations_ = std::make_shared<UcxRegistrations>(services_, found.context);
  }
  std::shared_ptr<UcxPort>& common = common_ports_.at(static_cast<size_t>(side));
  if (found.is_common && found.port) common = found.port;
  if (found.port) found.port->open();
  return found.is_common ? common : found.port;
}

void UcxHub::release(const RegionInfo& revoked) {
  if (registrations_) registrations_->release(revoked);
}

void UcxHub::close() {
  closed_ = true;
  common_ports_ = {};
  registrations_.reset();
  services_.chores.post([self = shared_from_this()] { self->context_.reset(); });
}

}  // namespace tensorferry::detail
