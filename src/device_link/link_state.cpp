#include "device_link/link_state.h"

#include "base/interruption.h"

namespace tensorferry::detail {
namespace {

constexpr auto kWatchPeriod = 50ms;
// Less than the kernels' timeout, so that a peer that has stalled makes room in the queue before they give up on it.
constexpr double kPatienceInTimeouts = 0.5;

// Routes take the GPU that writes from a plan's local region.
std::shared_ptr<Plan> plan_for_kernels_on(Gpu& gpu) {
  auto plan = std::make_shared<Plan>();
  plan->direction = Direction::Write;
  plan->is_for_kernels = true;
  const RegionInfo anywhere{.place = {.type = MemoryType::Vram, .gpu = gpu.uuid()}};
  plan->local_regions.emplace_back(std::make_shared<RegionRecord>(anywhere))->gpu = &gpu;
  return plan;
}

}  // namespace

DeviceLinkState::DeviceLinkState(std::shared_ptr<AgentCore> agent, std::span<const Window> windows, Gpu& gpu,
                                 Seconds timeout)
    : agent_(std::move(agent)), gpu_(gpu), timeout_(timeout) {
  for (const Window& window : windows) {
    if (const MaybeError failure = error_from([&] { add_window(window); }))
      fail(kind_of(*failure), "window {}: {}", windows_.size(), failure->what());
  }
  std::vector<std::string> names;
  names.reserve(owners_.size());
  for (const Owner& owner : owners_) names.push_back(owner.peer ? owner.peer->contact.name : agent_->self().name);
  status_.emplace(gpu, std::move(names));
  try {
    for (uint32_t number = 1; number < owners_.size(); ++number) {
      await(number, [&] { return choose_route(number); });
      if (owners_[number].requests) open_over_network(number);
    }
    locate_windows();
    upload();
    services_.loop.call([this] { watch_peers(); });
    status_->require_none_failed();
  } catch (...) {
    release();
    throw;
  }
}

DeviceLinkState::~DeviceLinkState() {
  if (const MaybeError failure = error_from([this] { close(); })) services_.log(LogLevel::Error, "{}", failure->what());
  if (handle_) release();
}

void DeviceLinkState::add_window(const Window& window) {
  if (window.length == 0) {
    regions_of_windows_.push_back(0);
    return windows_.push_back({});
  }
  const auto is_writable = [](const RegionInfo& region) { return !region.read_only; };
  if (window.peer) window.peer->require_current();
  const RegionRef region = window.peer
                               ? window.peer->regions.oldest_covering(window.address, window.length, is_writable)
                               : services_.registry.covering(window.address, window.length);
  if (!region) {
    fail(ErrorCode::NotRegistered, "{} bytes at {:#x} lie in no one {}", window.length, window.address,
         window.peer ? "writable region of " + quote(window.peer->contact.name) : "region of this agent");
  }
  if (!region->place.is_vram()) fail(ErrorCode::InvalidArgument, "the {} is not VRAM", region->to_string());
  if (!window.peer && region->gpu != &gpu_)
    fail(ErrorCode::InvalidArgument, "the {} is on another GPU than the link", region->to_string());

  auto owner = std::ranges::find(owners_, window.peer, &Owner::peer);
  if (owner == owners_.end()) owner = owners_.insert(owner, Owner{window.peer});
  if (!owner->plan) owner->plan = plan_for_kernels_on(gpu_);
  std::vector<RegionRef>& regions = owner->plan->remote_regions;
  const size_t index = std::ranges::find(regions, region) - regions.begin();
  if (index == regions.size()) regions.push_back(region);
  if (region->place.gpu != regions.front()->place.gpu)
    fail(ErrorCode::InvalidArgument, "it is on another GPU than an earlier window of the same peer");
  if (window.peer && regions.size() > kMostWindowRegions)
    fail(ErrorCode::LimitExceeded, "a link may have windows in {} regions of one peer", kMostWindowRegions);
  regions_of_windows_.push_back(index);
  windows_.push_back({nullptr, window.address, window.length, static_cast<uint32_t>(owner - owners_.begin())});
}

void DeviceLinkState::await(uint32_t owner, const std::function<bool()>& is_done_in_loop) {
  const auto is_over = [&] {
    bool is_done = false;
    const MaybeError failure = error_from([&] { services_.loop.call([&] { is_done = is_done_in_loop(); }); });
    if (failure) status_->note_failure(owner, *failure);
    return is_done || status_->has_failed(owner);
  };
  if (!nap_until(is_over, open_by_))
    status_->note_failure(owner, make_error(ErrorCode::Timeout, "it did not open within {} s", timeout_.count()));
  status_->require_none_failed();
}

bool DeviceLinkState::choose_route(uint32_t number) {
  Owner& owner = owners_[number];
  PeerState& peer = *owner.peer;
  peer.require_current();
  if (!owner.posting) {
    owner.posting = Loop::Subscription([&peer] { peer.posting_ended(); });
    peer.posting_started();
  }
  const auto changed = [this, number](const MaybeError& failure) {
    if (failure) status_->note_failure(number, *failure);
  };
  const std::optional<Connection::Choice> choice = peer.choose(*owner.plan, changed, owner.waiting);
  if (!choice) return false;
  owner.waiting = {};
  if (choice->stale) throw Error(*choice->stale);
  owner.mapping = choice->route->map_for_kernels(std::make_shared<Job>(owner.plan, [](const MaybeError&) {}));
  owner.requests = choice->route->window_requests();
  return true;
}

void DeviceLinkState::open_over_network(uint32_t number) {
  Owner& owner = owners_[number];
  const RdmaLibrary& library = owner.requests->library;
  if (!nics_) {
    nic_ = &nics_.emplace(services_.config, library, &gpu_, services_.log).choose(0);
    forwarder_ = std::make_shared<Forwarder>(services_, *nic_, *status_, timeout_ * kPatienceInTimeouts);
  }
  if (&nic_->library != &library)
    fail(ErrorCode::NoPath, "one link cannot reach some peers by {} and others by {}", nic_->library.name,
         library.name);
  const auto queue = std::make_shared<WriteQueue>(*nic_);
  std::string address;
  nic_->loop.call([&] { address = forwarder_->add_owner(number, queue); });
  const auto answered = [this, number](const MaybeError& failure, WindowRequests::Grant grant) {
    Owner& asked = owners_[number];
    if (failure) return status_->note_failure(number, *failure);
    if (!asked.granted) asked.granted = std::move(grant);
  };
  await(number, [&] {
    if (!owner.grant) owner.grant = owner.requests->open(address, owner.plan->remote_regions, answered);
    return owner.granted.has_value();
  });
}

void DeviceLinkState::locate_windows() {
  for (size_t i = 0; i < windows_.size(); ++i) {
    device::layout::Window& window = windows_[i];
    const Owner& owner = owners_[window.owner];
    if (owner.granted) continue;
    const uint64_t shift = owner.mapping ? owner.mapping->shift_of(regions_of_windows_[i]) : 0;
    window.mapped = reinterpret_cast<unsigned char*>(window.address + shift);
  }
  if (!forwarder_) return;
  nic_->loop.call([this] {
    for (uint32_t number = 0; number < owners_.size(); ++number) {
      if (const auto& granted = owners_[number].granted) forwarder_->connect(number, granted->address);
    }
    for (size_t i = 0; i < windows_.size(); ++i) {
      if (const auto& granted = owners_[windows_[i].owner].granted)
        forwarder_->add_window(i, windows_[i], granted->keys.at(regions_of_windows_[i]));
    }
    nic_->loop.activate(forwarder_);
  });
}

void DeviceLinkState::upload() {
  static_assert(sizeof(device::Link) <= kChunkGranularity);
  const auto link = std::make_unique<device::Link>();
  link->version = device::layout::kVersion;
  link->doorbell = &status_->doorbell();
  link->timeout_ns = std::chrono::nanoseconds(time_after(timeout_, {}).time_since_epoch()).count();
  link->window_count = windows_.size();
  std::ranges::copy(windows_, std::begin(link->windows));
  handle_ = gpu_.allocate_shareable(kChunkGranularity);
  gpu_.copy_with_engine(handle_->shift(), reinterpret_cast<uint64_t>(link.get()), sizeof *link);
  for (const auto copied = gpu_.mark(); !copied->reached();) std::this_thread::yield();
}

// A mapping outlasts its peer and its registration, so kernels would not notice their end by themselves.
void DeviceLinkState::watch_peers() {
  for (uint32_t number = 1; number < owners_.size(); ++number) {
    const Owner& owner = owners_[number];
    if (status_->has_failed(number)) continue;
    const MaybeError failure = error_from([&owner] {
      owner.peer->require_current();
      if (owner.mapping) owner.mapping->check();
    });
    if (failure) status_->note_failure(number, *failure);
  }
  if (owners_.size() > 1) watch_timer_ = services_.loop.at(Clock::now() + kWatchPeriod, [this] { watch_peers(); });
}

std::unique_lock<std::mutex> DeviceLinkState::lock_open() {
  agent_->lifetime().require_own_process();
  std::unique_lock lock(mutex_);
  if (!handle_) fail(ErrorCode::Released, "the device link is closed");
  return lock;
}

device::Link* DeviceLinkState::handle() {
  const auto lock = lock_open();
  return reinterpret_cast<device::Link*>(handle_->shift());
}

bool DeviceLinkState::is_mapped(size_t window) {
  const auto lock = lock_open();
  if (window >= windows_.size())
    fail(ErrorCode::InvalidArgument, "there is no window {} among {}", window, windows_.size());
  return windows_[window].mapped != nullptr;
}

void DeviceLinkState::wake() {
  const auto lock = lock_open();
  if (forwarder_) nic_->wake();
}

void DeviceLinkState::check() {
  const auto lock = lock_open();
  services_.loop.call([this] { watch_peers(); });
  status_->check();
}

void DeviceLinkState::close() {
  agent_->lifetime().require_own_process();
  const std::lock_guard lock(mutex_);
  if (!handle_) return;
  bool has_lost_requests = false;
  const auto is_drained = [&] {
    bool drained = false;
    nic_->loop.call([&] {
      drained = forwarder_->is_drained();
      has_lost_requests = forwarder_->has_lost_requests();
    });
    return drained;
  };
  // It ends, since a peer that stalls fails.
  if (forwarder_) nap_until(is_drained, TimePoint::max());
  release();
  if (!has_lost_requests) return;
  status_->require_none_failed();
  fail(ErrorCode::LimitExceeded, "the device link lost requests, since its queue stayed full for its timeout");
}

void DeviceLinkState::release() {
  if (forwarder_) nic_->loop.call([this] { forwarder_->close(); });
  nics_.reset();
  forwarder_.reset();
  services_.loop.call([this] {
    watch_timer_ = {};
    for (Owner& owner : owners_) {
      if (const CopyRef mapping = std::move(owner.mapping)) mapping->finish({});
      owner.waiting = {};
      owner.grant = {};
      owner.requests.reset();
      owner.posting = {};
    }
  });
  handle_.reset();
}

}  // namespace tensorferry::detail
