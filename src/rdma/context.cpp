#include "rdma/context.h"

#include "net/socket.h"

namespace tensorferry::detail {
namespace {

constexpr size_t kDescriptorsToConnect = 8;

}  // namespace

Loop::Subscription RdmaContext::find_workers(Side side, bool within_host, const std::string& own_address,
                                             Opened opened) {
  auto waiter = std::make_shared<Opened>(std::move(opened));
  services_.background.post([self = shared_from_this(), side, within_host, own_address, weak = std::weak_ptr(waiter)] {
    if (weak.expired()) return;
    Found found;
    const MaybeError failure = error_from([&] { found = self->make_workers(side, within_host, own_address); });
    self->services_.loop.post([self, weak, failure, found = std::move(found)] {
      if (self->closed_) return;
      const MaybeError error = failure ? failure : error_from([&] { self->adopt(found); });
      if (const auto tell = weak.lock()) (*tell)(error, found.workers);
    });
  });
  return Loop::Subscription([waiter] {});
}

RdmaContext::Found RdmaContext::make_workers(Side side, bool within_host, const std::string& own_address) {
  if (running_.empty()) {
    const std::string& tcp_address = Endpoint{own_address}.is_loopback() ? tcp_address_ : own_address;
    std::vector<RunningNic> running;
    for (RdmaNic& nic : library_.start_nics({services_.config, services_.registry.gpus(), tcp_address})) {
      services_.log(LogLevel::Info, "started {} on the devices {}", nic.context->origin(), nic.devices);
      running.push_back({std::move(nic), running.empty() ? nullptr : std::make_unique<Loop>(services_.log, "tf-nic")});
    }
    has_shared_memory_ = running.front().nic.context->has_device("memory");
    running_ = std::move(running);
  }
  Found found;
  for (const RunningNic& each : running_) found.nics.push_back(each.nic);
  if (within_host && has_shared_memory_) {
    require_room_to_start(library_.name);
    found.workers.push_back(std::make_shared<RdmaWorker>(services_.loop, running_.front().nic, library_));
  } else {
    for (RunningNic& each : running_) found.workers.push_back(common_worker(each, side));
  }
  require_spare_descriptors(library_.name, kDescriptorsToConnect);
  return found;
}

std::shared_ptr<RdmaWorker> RdmaContext::common_worker(RunningNic& running, Side side) {
  std::shared_ptr<RdmaWorker>& worker = running.common_workers.at(static_cast<size_t>(side));
  if (!worker) {
    require_room_to_start(library_.name);
    worker = std::make_shared<RdmaWorker>(running.own_loop ? *running.own_loop : services_.loop, running.nic, library_);
  }
  // Each time, since an earlier try may have met a shortage.
  if (running.own_loop) running.own_loop->call([&] { worker->open(); });
  return worker;
}

void RdmaContext::adopt(const Found& found) {
  if (!registrations_) {
    why_no_vram_ = found.nics.front().context->why_no_vram();
    registrations_ = std::make_shared<RdmaRegistrations>(services_, found.nics);
  }
  found.workers.front()->open();
}

void RdmaContext::release(const RegionInfo& revoked) {
  if (registrations_) registrations_->release(revoked);
}

void RdmaContext::close() {
  closed_ = true;
  registrations_.reset();
  services_.background.post([self = shared_from_this()] {
    for (const RunningNic& each : self->running_) {
      if (each.own_loop) each.own_loop->stop();
    }
    // The first NIC's workers must end in the agent's loop, and by now the others may.
    self->services_.loop.post([self] { self->running_.clear(); });
  });
}

}  // namespace tensorferry::detail
