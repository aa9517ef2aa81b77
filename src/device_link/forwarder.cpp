#include "device_link/forwarder.h"

namespace tensorferry::detail {
namespace {

using device::layout::kNoTicket;
using device::layout::kQueueLength;
using device::layout::Operation;
using device::layout::Request;

// Past this many requests that are not visible yet, kernels wait for room in the queue.
constexpr size_t kMostPending = 16 * size_t{kQueueLength};

}  // namespace

std::string Forwarder::add_owner(uint32_t owner, std::shared_ptr<WriteQueue> queue) {
  return owners_.emplace(owner, Owner{std::move(queue)}).first->second.queue->open([this, owner](const Error& failure) {
    status_.note_failure(owner, failure);
  });
}

void Forwarder::connect(uint32_t owner, const std::string& address) {
  WriteQueue& queue = *owners_.at(owner).queue;
  queue.connect(address, 0);
  if (const RdmaLanes lanes = queue.lanes(); !lanes.has_rdma) throw nic_.library.why_slow(lanes);
}

void Forwarder::add_window(size_t number, const device::layout::Window& window, const std::string& key) {
  Owner& owner = owners_.at(window.owner);
  if (!owner.targets.contains(key)) owner.targets.emplace(key, owner.queue->add_target(key, true));
  windows_.emplace(number, NetworkWindow{window, owner.targets.at(key)});
}

bool Forwarder::has_request() const {
  const std::atomic_ref stamp(status_.doorbell().requests[taken_ % kQueueLength].stamp);
  return stamp.load(std::memory_order_acquire) == static_cast<uint32_t>(taken_ + 1);
}

Activity Forwarder::poll(TimePoint now) {
  if (is_closed_) return Activity::Idle;
  sources_.remove_if([](const std::shared_ptr<Source>& each) {
    return each->region->revoked || (each->backing && each->backing->replaced);
  });
  const uint64_t first = taken_;
  for (; taken_ < first + kQueueLength && pending_ < kMostPending && has_request(); ++taken_)
    take(Request(status_.doorbell().requests[taken_ % kQueueLength]), now);
  if (taken_ == first && pending_ == 0) return Activity::Waiting;
  for (auto& [number, owner] : owners_) advance(number, owner, now);
  // Last, since a kernel takes a request that is taken and not pending for visible.
  std::atomic_ref(status_.doorbell().taken).store(taken_, std::memory_order_release);
  return taken_ != first ? Activity::Busy : Activity::Waiting;
}

void Forwarder::take(const Request& request, TimePoint now) {
  const auto found = windows_.find(request.window);
  if (found == windows_.end()) {  // Only if a kernel has overwritten the link.
    std::atomic_ref(status_.doorbell().faults[device::layout::kBadArgument]) = 1;
    return;
  }
  const uint32_t number = found->second.window.owner;
  Owner& owner = owners_.at(number);
  const MaybeError failure = error_from([&] {
    if (owner.tickets.empty()) owner.progressed_at = now;
    owner.tickets.push_back(taken_);
    ++pending_;
    if (!status_.has_failed(number)) queue(request, found->second, *owner.queue);
  });
  if (!failure) return;
  owner.first_lost = std::min(owner.first_lost, taken_);
  status_.note_failure(number, *failure);
}

void Forwarder::queue(const Request& request, const NetworkWindow& found, WriteQueue& queue) {
  const bool is_put = request.operation == Operation::Put;
  const uint64_t length = is_put ? request.length : sizeof request.operand;
  if (length == 0 || request.offset > found.window.length || length > found.window.length - request.offset)
    fail(ErrorCode::InvalidArgument, "a kernel has overwritten the link's memory");
  const uint64_t destination = found.window.address + request.offset;
  if (is_put) return queue.put(found.target, destination, source_at(request.operand, length), length);
  request.operation == Operation::Add ? queue.add(found.target, destination, request.operand)
                                      : queue.store(found.target, destination, request.operand);
}

WriteQueue::Source Forwarder::source_at(uint64_t address, uint64_t length) {
  auto found = std::ranges::find_if(sources_, [&](const auto& each) { return each->region->holds(address, length); });
  // The NIC would go on reading the old memory.
  if (found != sources_.end() && (*found)->backing && !(*found)->backing->is_intact(address, length)) {
    sources_.erase(std::exchange(found, sources_.end()));
    services_.vram_watch.sweep();
  }
  if (found == sources_.end()) {
    const auto source = std::make_shared<Source>();
    const RegionRef& region = source->region = services_.registry.covering(address, length);
    if (!region || (region->place.is_vram() && region->gpu != nic_.gpu)) {
      fail(ErrorCode::NotRegistered,
           "a kernel put {} bytes from {:#x}, which no one region of its GPU or in DRAM holds", length, address);
    }
    source->uses.add(region);
    if (region->place.is_vram()) source->backing = services_.vram_watch.watch(region);
    source->registration = nic_.register_memory(region->address, region->length, region->place.is_vram());
    found = sources_.insert(sources_.end(), source);
  }
  return {address, {*found, (*found)->registration.get()}, (*found)->region->place.is_vram()};
}

void Forwarder::advance(uint32_t number, Owner& owner, TimePoint now) {
  if (owner.tickets.empty() && owner.first_lost == kNoTicket) return;
  WriteQueue& queue = *owner.queue;
  for (; owner.finished < queue.visible(); ++owner.finished, --pending_) {
    owner.tickets.pop_front();
    owner.progressed_at = now;
  }
  if (!owner.tickets.empty() && now - owner.progressed_at > patience_)
    status_.note_failure(number, make_error(ErrorCode::Timeout, "no write arrived for {} s", patience_.count()));
  if (status_.has_failed(number)) {
    queue.close({ErrorCode::Released, "the peer has failed"});
    if (!owner.tickets.empty()) owner.first_lost = std::min(owner.first_lost, owner.tickets.front());
    pending_ -= owner.tickets.size();
    owner.tickets.clear();
  }
  queue.post();
  std::atomic_ref(status_.doorbell().owners[number].oldest_pending) =
      owner.tickets.empty() ? owner.first_lost : owner.tickets.front();
}

bool Forwarder::has_lost_requests() const {
  return std::atomic_ref(status_.doorbell().faults[device::layout::kQueueFull]) != 0 ||
         std::ranges::any_of(owners_, [](const auto& each) { return each.second.first_lost != kNoTicket; });
}

void Forwarder::close() {
  is_closed_ = true;
  for (auto& [number, owner] : owners_) owner.queue->close({ErrorCode::Released, "the link was closed"});
  sources_.clear();
}

}  // namespace tensorferry::detail
