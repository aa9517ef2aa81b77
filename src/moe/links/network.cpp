#include "moe/links/network.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <set>

#include "base/fork.h"
#include "base/paths.h"
#include "moe/cpu/host.h"
#include "transports/libfabric/libfabric_transport.h"
#include "transports/ucx/ucx_transport.h"

namespace tensorferry::detail::moe {
namespace {

constexpr auto kTimeForTrial = 10s;
constexpr auto kTimeToStop = 100ms;
constexpr size_t kMostInfoBytes = 64 * kKiB;
// A word of the header's padding.
constexpr uint64_t kTrialWord = sizeof(InboxHeader) - sizeof(uint64_t);

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// A graph's host node holds a bare pointer, and may still run when the exchange has closed.
struct LiveNetworks {
  std::mutex mutex;
  std::set<void*> all;
};

void wake_if_live(void* network) {
  auto& live = per_process<LiveNetworks>();
  const std::lock_guard lock(live.mutex);
  if (live.all.contains(network)) static_cast<Network*>(network)->wake();
}

}  // namespace

// Queues a write for each word that the phases change in a doorbell.
//
// Signals are not read back, and still no value replaces a later one. A message lies between two flags of one slot, a
// slot's next credit follows a message for which the peer had to see the last one, and heartbeats need only change.
class Network::Channel::Doorbell final : public Pollable {
 public:
  Doorbell(const Channel& channel, uint32_t target)
      : group_(channel.network_.group_),
        words_(channel.doorbell_words()),
        queue_(channel.boxes_.front().queue),
        outbox_(address_of(channel.outbox())),
        is_vram_(channel.nic_.gpu != nullptr),
        registration_(channel.boxes_.front().outbox_registration),
        target_(target),
        peers_inbox_(channel.peers_inbox_) {}

  void put(uint64_t offset, uint64_t bytes) const {
    queue_->put(target_, peers_inbox_ + offset, {outbox_ + offset, registration_.lock(), is_vram_}, bytes);
  }

  Activity poll(TimePoint /*now*/) override {
    if (queue_->failure()) return Activity::Idle;
    const uint64_t queued = queue_->queued();
    // Read first and sent last, so that it overtakes no message.
    const uint64_t close_reason = Host::load_acquire(&words_.close_reason);
    // Ahead of the messages, which these need not wait for.
    forward(words_.heartbeat, Host::load(&words_.heartbeat), forwarded_.heartbeat);
    for (uint32_t slot = 0; slot < group_.slots; ++slot)
      forward(words_.credits[slot], Host::load_acquire(&words_.credits[slot]), forwarded_.credits[slot]);
    for (uint32_t slot = 0; slot < group_.slots; ++slot) {
      const uint64_t flag = Host::load_acquire(&words_.flags[slot]);
      if (flag == forwarded_.flags[slot]) continue;
      put(group_.offset_of(slot), std::min(Host::load(&words_.lengths[slot]), group_.message_bytes));
      forward(words_.flags[slot], flag, forwarded_.flags[slot]);
    }
    if (close_reason != forwarded_.close_reason && queue_->is_idle()) {
      put(kTrialWord, sizeof(uint64_t));  // Once this is visible, so are the flags and credits.
      forward(words_.close_reason, close_reason, forwarded_.close_reason);
    }
    queue_->post();
    return queue_->queued() != queued ? Activity::Busy : Activity::Waiting;
  }

 private:
  void forward(const uint64_t& word, uint64_t value, uint64_t& forwarded) const {
    if (value == forwarded) return;
    queue_->store(target_, peers_inbox_ + (address_of(&word) - address_of(&words_)), value);
    forwarded = value;
  }

  const Group& group_;
  const InboxHeader& words_;
  const std::shared_ptr<WriteQueue> queue_;
  const uint64_t outbox_;
  const bool is_vram_;
  // Not owned, since the loop may keep this object for longer than the outbox lasts. The queue is closed by then.
  const std::weak_ptr<const rdma::RegisteredMemory> registration_;
  const uint32_t target_;
  const uint64_t peers_inbox_;
  InboxHeader forwarded_ = initial_inbox_header(group_);
};

Network::Network(const Config& config, const Group& group, Backend& backend, Gpu* gpu, const Log& log)
    : config_(config), group_(group), backend_(backend), gpu_(gpu), log_(log) {
  auto& live = per_process<LiveNetworks>();
  const std::lock_guard lock(live.mutex);
  live.all.insert(this);
}

Network::~Network() {
  auto& live = per_process<LiveNetworks>();
  const std::lock_guard lock(live.mutex);
  live.all.erase(this);
}

std::vector<const RdmaLibrary*> Network::libraries_for(const Config& config) {
  const PathSet allowed = allowed_paths(config);
  std::vector<const RdmaLibrary*> libraries;
  for (const RdmaLibrary* library : {wanted_libfabric(config), &ucx_library()}) {
    if (library != nullptr && allowed.contains(library->path) && !library->objection(config))
      libraries.push_back(library);
  }
  return libraries;
}

std::unique_ptr<Network::Channel> Network::open(const RdmaLibrary& library, uint32_t peer) {
  free_unused(0s);
  WriteNics& nics = nics_.try_emplace(&library, config_, library, gpu_, log_, WriteNics::Use::All).first->second;
  return std::make_unique<Channel>(*this, nics.choose(group_.rank + peer), peer);
}

void Network::wake() {
  const std::lock_guard lock(mutex_);
  for (WriteNic* nic : nics_with_links_) nic->wake();
}

void Network::wake_at_each_replay(Stream stream) {
  if (const std::lock_guard lock(mutex_); nics_with_links_.empty()) return;
  const std::optional<uint64_t> capture = backend_.capture_of(stream);
  if (!capture || capture == latest_capture_) return;
  backend_.call_at_each_replay(stream, wake_if_live, this);
  latest_capture_ = capture;
}

// On the caller's thread, because freeing VRAM may wait for a kernel that waits for a NIC's thread.
void Network::free_unused(Seconds timeout) {
  for (const TimePoint deadline = time_after(timeout);; std::this_thread::sleep_for(200us)) {
    unused_.remove_if([](const Boxes& each) { return !each.queue || !each.queue->is_running(); });
    if (unused_.empty() || Clock::now() > deadline) return;
  }
}

Network::Channel::Channel(Network& network, WriteNic& nic, uint32_t peer) : network_(network), nic_(nic), peer_(peer) {
  const MaybeError failure = error_from([&] {
    Boxes& boxes = boxes_.front();
    const uint64_t bytes = network.group_.inbox_bytes();
    const InboxHeader header = initial_inbox_header(network.group_);
    doorbell_words() = header;
    boxes.memory = network.backend_.allocate_for_nic(round_up(2 * bytes, kChunkGranularity));
    network.backend_.copy(inbox(), &header, sizeof header);
    boxes.inbox_registration = nic.register_memory(address_of(inbox()), bytes, nic.gpu != nullptr);
    boxes.outbox_registration = nic.register_memory(address_of(outbox()), bytes, nic.gpu != nullptr);
    boxes.queue = std::make_shared<WriteQueue>(nic, /*reads_signals_back=*/false);
    WireWriter info;
    nic.loop.call([&] { info.put_string(queue().open(std::bind_front(&Channel::on_failure, this))); });
    info.put_string(boxes.inbox_registration->key).put(address_of(inbox())).put_flag(nic.gpu != nullptr);
    connection_info_ = info.take();
  });
  if (!failure) return;
  release();
  throw Error(*failure);
}

std::string Network::Channel::count_endpoints(std::string_view connection_info) {
  WireReader reader(connection_info);
  peers_address_ = reader.get_string(kMostInfoBytes);
  peers_key_ = reader.get_string(kMostInfoBytes);
  peers_inbox_ = reader.get<uint64_t>();
  peer_has_vram_ = reader.get_flag();
  WireWriter count;
  nic_.loop.call([&] { count.put(nic_.worker->made_for(peers_address_)); });
  return count.take();
}

void Network::Channel::connect(std::string_view endpoint_count, bool needs_rdma) {
  trial_ends_at_ = Clock::now() + kTimeForTrial;
  nic_.loop.call([&] {
    queue().connect(peers_address_, WireReader(endpoint_count).get<uint64_t>());
    const RdmaLanes lanes = queue().lanes();
    if (!lanes.has_rdma && (needs_rdma || !lanes.has_reads)) throw nic_.library.why_slow(lanes);
    // The peer's endpoint may need this worker to connect, and not every NIC raises an event for that.
    nic_.worker->begin_grant(nic_.gpu);
    attention_ = Loop::Subscription([this] { nic_.worker->end_grant(); });
    const uint32_t target = queue().add_target(peers_key_, peer_has_vram_);
    doorbell_ = std::make_shared<Doorbell>(*this, target);
    doorbell_->put(kTrialWord, sizeof(uint64_t));
    queue().post();
  });
}

bool Network::Channel::has_reached_peer() const {
  bool has_reached = false;
  nic_.loop.call([&] {
    if (const MaybeError& failure = queue().failure()) throw Error(*failure);
    has_reached = queue().is_idle();
  });
  if (has_reached || Clock::now() < trial_ends_at_) return has_reached;
  fail({ErrorCode::NoPath, nic_.library.silent}, "a write over {} did not arrive within {} s", nic_.library.name,
       kTimeForTrial.count());
}

void Network::Channel::start(const UniqueFd& liveness_socket) {
  nic_.loop.call([&] {
    {
      const ForkDelay delay;
      liveness_socket_ = UniqueFd(check_system(fcntl(liveness_socket.get(), F_DUPFD_CLOEXEC, 0), "keep a socket"));
    }
    if (const MaybeError& failure = queue().failure()) throw Error(*failure);
    // A NIC retries writes to a dead host for seconds, which close_state() need not wait for.
    hang_up_ = nic_.loop.watch(liveness_socket_.get(), EPOLLRDHUP, [this] {
      queue().close({ErrorCode::PeerLost, "the peer has ended the link"});
    });
    attention_ = {};
    nic_.loop.activate(doorbell_);
  });
  const std::lock_guard lock(network_.mutex_);
  network_.nics_with_links_.insert(&nic_);
}

void Network::Channel::on_failure(const Error& failure) const {
  if (!liveness_socket_) return;
  shutdown(liveness_socket_.get(), SHUT_RDWR);
  network_.log_(LogLevel::Info, "the network link to rank {} failed: {}", peer_, failure.what());
}

Channel::CloseState Network::Channel::close_state() const {
  bool is_closed = false;
  nic_.loop.call([&] {
    doorbell_->poll(Clock::now());
    is_closed = queue().failure() || queue().is_idle();
  });
  return is_closed ? CloseState::Closed : CloseState::Undelivered;
}

void Network::Channel::release() {
  Boxes& boxes = boxes_.front();
  nic_.loop.call([&] {
    if (boxes.queue) boxes.queue->close({ErrorCode::Released, "the link has ended"});
    attention_ = {};
    hang_up_ = {};
    liveness_socket_ = {};
    doorbell_.reset();
  });
  // From here on the NIC refuses a late write, so it reaches nothing.
  boxes.inbox_registration.reset();
  network_.unused_.splice(network_.unused_.end(), boxes_);
  network_.free_unused(kTimeToStop);
}

}  // namespace tensorferry::detail::moe
