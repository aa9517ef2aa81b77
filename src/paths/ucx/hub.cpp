#include "paths/ucx/hub.h"

#include <sys/epoll.h>

#include <cstdlib>

#include "net/socket.h"
#include "platform/plugin.h"
#include "platform/topology.h"

namespace tensorferry::detail {
namespace {

constexpr auto kSpinAfterWork = 100us;

std::shared_ptr<ucx::Context> open_context(const Services& services, const std::string& tcp_address) {
  std::vector<std::string> gpus;
  for (const Gpu* gpu : services.registry.gpus()) gpus.push_back(gpu->pci_address());
  const std::vector<std::string> ports = nearest_rdma_ports(gpus);
  const std::string interface = interface_with(tcp_address);
  ucx::Options options{services.config.ucx_library, interface.empty() ? "lo" : interface, static_cast<unsigned>(ports.size())};
  for (const std::string& port : ports) options.devices += "," + port;

  std::shared_ptr<ucx::Context> context;
  Outcome failure;
  reinterpret_cast<ucx::Entry>(find_in_plugin("ucx", ucx::kEntryName))(options, context, failure);
  if (failure) throw Error(*failure);
  services.log(LogLevel::Info, "started {}, suggesting the devices {}", context->origin(), options.devices);
  return context;
}

}  // namespace

Outcome UcxHub::objection() const {
  const bool asked_for = !services_.config.paths.empty() || std::getenv("UCX_TLS") != nullptr;
  if (asked_for || registrations_ || !nearest_rdma_ports({}).empty()) return std::nullopt;
  return Error(ErrorCode::NoPath, "this process has access to no active RDMA port");
}

Loop::Subscription UcxHub::start(Side side, Completion started) {
  Part& wanted = part(side);
  wanted.waiters.emplace(next_waiter_, std::move(started));
  if (wanted.worker) {
    services_.loop.post([self = shared_from_this(), side] { self->on_started(side, {}, nullptr); });
  } else if (!std::exchange(wanted.starting, true)) {
    services_.chores.post([self = shared_from_this(), side]() mutable {
      std::shared_ptr<ucx::Worker> worker;
      const Outcome failure = attempt([&] { worker = self->make_worker(side); });
      Loop& loop = self->services_.loop;
      loop.post([self = std::move(self), side, failure, worker = std::move(worker)] { self->on_started(side, failure, worker); });
    });
  }
  return Loop::Subscription([&wanted, id = next_waiter_++] { const auto removed = wanted.waiters.extract(id); });
}

std::shared_ptr<ucx::Worker> UcxHub::make_worker(Side side) {
  if (!context_) context_ = open_context(services_, tcp_address_);
  return context_->make_worker([&links = part(side).links](ucx::Arrival arrival) {
    const auto link = links.find(arrival.label.link);
    if (link != links.end()) std::function(link->second)(std::move(arrival));  // A copy, since it may end the link.
  });
}

void UcxHub::on_started(Side side, const Outcome& failure, std::shared_ptr<ucx::Worker> worker) {
  if (closed_) return;
  Part& started = part(side);
  started.starting = false;
  if (worker) {
    if (!registrations_) registrations_ = std::make_shared<UcxRegistrations>(services_, context_);
    handles_vram_ = context_->handles_vram();
    started.watch = services_.loop.watch(worker->descriptor(), EPOLLIN, [this] { wake(); });
    started.worker = std::move(worker);
    wake();
  }
  for (const uint64_t end = next_waiter_; !started.waiters.empty() && started.waiters.begin()->first < end;) {
    started.waiters.extract(started.waiters.begin()).mapped()(failure);
  }
}

std::unique_ptr<ucx::Endpoint> UcxHub::connect(Side side, const std::string& peer_address, std::function<void(const Error&)> on_failure) {
  wake();
  auto endpoint = part(side).worker->connect(peer_address, std::move(on_failure));
  ++part(side).made[sha256(peer_address)];
  return endpoint;
}

Loop::Subscription UcxHub::receive(Side side, uint64_t link, std::function<void(ucx::Arrival)> on_arrival) {
  if (!part(side).links.emplace(link, std::move(on_arrival)).second) fail(ErrorCode::Refused, "the link's number is taken");
  return Loop::Subscription([this, side, link] {
    part(side).links.erase(link);
    wake();  // Its endpoint is about to close.
  });
}

void UcxHub::work_on(Gpu* gpu, const Task& calls) {
  wake();
  if (gpu != nullptr) gpu_ = gpu;
  gpu != nullptr ? gpu->within_context(calls) : calls();
}

void UcxHub::release(const RegionInfo& revoked) {
  if (registrations_) registrations_->release(revoked);
}

void UcxHub::close() {
  closed_ = true;
  for (Part& each : parts_) {
    each.watch = {};
    each.worker.reset();
  }
  registrations_.reset();
  services_.chores.post([self = shared_from_this()] { self->context_.reset(); });
}

Activity UcxHub::poll(TimePoint now) {
  bool busy = false;
  const auto progress = [&] {
    for (const Part& each : parts_) busy |= each.worker && each.worker->progress();
  };
  gpu_ != nullptr ? gpu_->within_context(progress) : progress();
  if (busy) {
    busy_at_ = now;
    return Activity::Busy;
  }
  // Not every transport raises an event when it can go on with a send.
  const auto may_sleep = [](const Part& each) { return !each.worker || (!each.worker->has_operations() && each.worker->arm()); };
  return now - busy_at_ > kSpinAfterWork && std::all_of(parts_.begin(), parts_.end(), may_sleep) ? Activity::Idle : Activity::Waiting;
}

}  // namespace tensorferry::detail
