// How a Rank makes and ends its links.
#include <algorithm>
#include <list>

#include "moe/rank.h"
#include "platform/gpu.h"

namespace tensorferry::detail::moe {
namespace {

// For a proxy's close message to be answered, when no message is left to deliver.
constexpr auto kTimeToAnswer = 1s;
// A connect polls once more after its deadline, and the store gets this long for that.
constexpr auto kTimeForLastPoll = 1s;

LinkKind kind_for_phases(const LinkMemory& memory) {
  if (memory.kind == Link::Mapped) return memory.peer_buffers ? LinkKind::MappedWithSendBuffers : LinkKind::Mapped;
  return memory.kind == Link::Network ? LinkKind::Network : LinkKind::Proxy;
}

}  // namespace

std::unique_ptr<ShareableBuffer> Rank::new_inbox() {
  auto inbox = backend_->allocate(round_up(group_.inbox_bytes(), kChunkGranularity));
  const InboxHeader header = initial_inbox_header(group_);
  backend_->copy(inbox->data(), &header, sizeof header);
  return inbox;
}

std::unique_ptr<ShareableBuffer> Rank::take_inbox(uint32_t peer) {
  return spare_inboxes_[peer] ? std::move(spare_inboxes_[peer]) : new_inbox();
}

void Rank::reserve_inboxes() {
  for (uint32_t peer = 0; peer < group_.ranks && options_.link != Link::Proxy; ++peer) {
    if (links_[peer]) spare_inboxes_[peer].reset();
    if (peer != group_.rank && !links_[peer] && !spare_inboxes_[peer]) spare_inboxes_[peer] = new_inbox();
  }
}

Network& Rank::network() {
  Gpu* gpu = device_ != tensorferry::moe::kCpu ? &start_gpu(device_) : nullptr;
  if (!network_) network_ = std::make_unique<Network>(options_.config, group_, *backend_, gpu, log_);
  return *(running_network_ = network_.get());
}

Proxy& Rank::proxy() {
  if (!proxy_)
    proxy_ = std::make_unique<Proxy>(name_of(options_), options_.config, group_, *backend_, heartbeat_, log_);
  return *(running_proxy_ = proxy_.get());
}

void Rank::connect(std::span<const uint32_t> ranks, Stream stream, bool active, Seconds timeout) {
  const Call call(*this, membership_mutex_);
  const RankSet peers = peers_among(ranks);
  const TimePoint deadline = time_after(timeout);
  if (peers.is_empty()) return;
  if (!options_.store) fail(ErrorCode::InvalidArgument, "the exchange needs a store to connect to other ranks");
  require_eager(stream, "connect");
  if (!monitor_ && options_.link != Link::Proxy) monitor_ = std::make_unique<PeerMonitor>(*group_.report, heartbeat_);
  const HostHeartbeat::Scope heartbeats(heartbeat_, deadline + kTimeForLastPoll);
  remove(peers, stream);
  try {
    release_ended_links(deadline);
    const MaybeError failure = run_handshakes(peers, stream, active, deadline);
    backend_->drain(stream);
    ignore_error([this] { reserve_inboxes(); });
    if (failure) throw Error(*failure);
  } catch (...) {
    for (uint32_t peer = 0; peer < group_.ranks && active && !is_forked(); ++peer) {
      if (peers.has(peer) && !links_[peer]) reporter_.expect(peer);
    }
    throw;
  }
}

MaybeError Rank::run_handshakes(const RankSet& peers, Stream stream, bool active, TimePoint deadline) {
  const StoreDeadline store_deadline(deadline + kTimeForLastPoll);
  const bool on_gpu = device_ != tensorferry::moe::kCpu;
  const auto allows = [this](Link kind) { return options_.link.value_or(kind) == kind; };
  if (!nvlink_ && on_gpu && options_.allow_fabric && allows(Link::Mapped)) nvlink_.emplace(options_.config);
  const LinkMaker maker{
      options_,
      group_,
      *backend_,
      on_gpu,
      send_buffers_.memory(),
      monitor_.get(),
      nvlink_ ? &*nvlink_ : nullptr,
      [this](uint32_t peer) { return take_inbox(peer); },
      allows(Link::Network) ? Network::libraries_for(options_.config) : std::vector<const RdmaLibrary*>(),
      [this]() -> Network& { return network(); },
      [this]() -> Proxy& { return proxy(); }};
  std::list<Handshake> handshakes;
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    if (peers.has(peer)) handshakes.emplace_back(maker, peer);
  }
  MaybeError failure;
  const auto note_failure = [&](uint32_t peer, ErrorCode code, const std::string& cause) {
    const std::string sentence = fmt::format("cannot connect to rank {}: {}", peer, cause);
    failure = failure ? Error(failure->code(), failure->what() + ("; " + sentence)) : Error(code, sentence);
  };
  const TimePoint began = Clock::now();
  for (Interrupts interrupts(began);; interrupts.check()) {
    require_open();  // So that close() need not wait for the deadline.
    const bool is_late = Clock::now() > deadline;
    handshakes.remove_if([&](Handshake& handshake) {
      try {
        if (handshake.advance()) {
          install(handshake.peer(), handshake.take_link(), active, stream);
          return true;
        }
        if (is_late) note_failure(handshake.peer(), ErrorCode::Timeout, handshake.what_is_missing());
        return is_late;
      } catch (const Error& error) {
        note_failure(handshake.peer(), error.code(), error.what());
        return true;
      }
    });
    if (handshakes.empty()) return failure;
    std::this_thread::sleep_for(std::clamp<Clock::duration>((Clock::now() - began) / 16, 200us, 20ms));
  }
}

void Rank::install(uint32_t peer, LinkMemory memory, bool active, Stream stream) {
  if (memory.is_fallback) {
    const std::string fallback =
        fmt::format("{} is slower than a mapped link, but {}",
                    memory.kind == Link::Proxy ? "the proxy" : "a network link", memory.reason);
    if (options_.config.strict) fail(ErrorCode::SlowPath, "{}", fallback);
    log_(LogLevel::Warning, "rank {}: {}", peer, fallback);
  }
  const LinkState link{.inbox = memory.channel ? memory.channel->inbox() : memory.inbox->data(),
                       .outbox = memory.channel ? memory.channel->outbox() : memory.outbox->data(),
                       .generation = ++generations_,
                       .sequence = kFirstSequence,
                       .state = active ? RankState::Active : RankState::Masked,
                       .kind = kind_for_phases(memory)};
  const std::byte* peer_buffers = memory.peer_buffers ? memory.peer_buffers->data() : nullptr;
  exclusively([&](Sequencer&) {
    backend_->run(Command{.group = group_,
                          .action = Command::Action::Install,
                          .peers = RankSet::only(peer),
                          .link = link,
                          .peer_buffers = peer_buffers,
                          .staging_buffer = memory.staging_buffer ? memory.staging_buffer->data() : nullptr},
                  stream);
    reporter_.forget(peer);
    if (memory.kind != Link::Proxy) monitor_->watch(peer, std::move(memory.liveness));
    const std::lock_guard lock(reports_mutex_);
    links_[peer] = std::move(memory);
  });
}

void Rank::disconnect(std::span<const uint32_t> ranks, Stream stream) {
  const Call call(*this, membership_mutex_);
  require_eager(stream, "disconnect");
  const RankSet peers = peers_among(ranks);
  remove(peers, stream);
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    if (peers.has(peer)) reporter_.forget(peer);
  }
  const HostHeartbeat::Scope heartbeats(heartbeat_, time_after(timeout_) + kTimeToAnswer);
  release_ended_links();
  ignore_error([this] { reserve_inboxes(); });  // A frozen peer may still hold the old one; connect then tries again.
}

void Rank::remove(const RankSet& peers, Stream stream) {
  exclusively([&](Sequencer&) {
    // The long wait comes before any change, so that an interrupt makes none. A command for no rank puts the stream
    // behind the calls on other streams.
    backend_->run(Command{.group = group_}, stream);
    send_buffers_.await_readers(peers, stream);
    backend_->drain(stream);
    end_links(peers, stream);
  });
}

void Rank::end_links(const RankSet& peers, Stream stream) {
  std::array<RankState, kMaxRanks> states{};
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) states[peer] = reporter_.state_of(peer);
  if (!closed_) {
    // A graph may yet drop one of the peers, which must be seen before its state is reset.
    backend_->run(Command{.group = group_, .action = Command::Action::Suspend, .peers = peers}, stream);
    backend_->wait();
    ignore_error([this] { reporter_.poll(); });
  }
  backend_->run(Command{.group = group_, .action = Command::Action::Remove, .peers = peers}, stream);
  backend_->wait();
  const TimePoint now = Clock::now();
  const std::lock_guard lock(reports_mutex_);
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    std::optional<LinkMemory>& link = links_[peer];
    if (!peers.has(peer) || !link) continue;
    reporter_.unlink(peer, states[peer] == RankState::Active);
    if (monitor_) monitor_->watch(peer, {});
    // A rank that has timed out is not waited for again.
    const TimePoint deliver_by = states[peer] == RankState::TimedOut ? now : time_after(timeout_, now);
    ended_links_[peer] = EndedLink{std::move(*link), deliver_by, now + kTimeToAnswer};
    link.reset();
  }
  wake_forwarders();
}

// After an interrupt, the next call that ends or makes links takes up the wait.
void Rank::release_ended_links(TimePoint deadline) {
  using CloseState = Channel::CloseState;
  Interrupts interrupts;
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    std::optional<EndedLink>& link = ended_links_[peer];
    while (link && link->memory.channel) {
      const CloseState close_state = link->memory.channel->close_state();
      const bool is_waited_for = close_state == CloseState::Undelivered && link->deliver_by > link->answer_by;
      if (close_state == CloseState::Closed) break;
      if (Clock::now() > std::min(deadline, is_waited_for ? link->deliver_by : link->answer_by)) {
        if (is_waited_for)
          log_(LogLevel::Warning, "rank {} may lack this rank's last message: it did not confirm it in time", peer);
        break;
      }
      interrupts.check();
      std::this_thread::sleep_for(200us);
    }
    link.reset();
  }
}

void Rank::close() {
  if (is_forked()) return;
  closed_ = true;
  if (membership_mutex_.is_held_here() || call_mutex_.is_held_here()) {
    close_is_due_ = true;
    return;
  }
  const std::lock_guard membership(membership_mutex_);
  const std::lock_guard calls(call_mutex_);
  if (!backend_) return;
  if (!has_left_) {
    // Before any change, so that the call can be repeated after an interrupt. A failure shows again below.
    ignore_error([this] {
      if (group_.has_send_buffers) backend_->wait();
      send_buffers_.await_readers(RankSet::all(), backend_->own_stream());
    });
  }
  if (!std::exchange(has_left_, true)) {
    metrics_.reset();
    failure_to_leave_ = error_from([this] {
      backend_->wait();  // First, so that the library's stream never queues behind a phase that waits.
      end_links(RankSet::all().without(group_.rank), backend_->own_stream());
    });
  }
  release_ended_links();
  const std::lock_guard reports(reports_mutex_);
  links_.clear();
  running_network_ = nullptr;
  network_.reset();
  running_proxy_ = nullptr;
  proxy_.reset();
  monitor_.reset();
  spare_inboxes_.clear();
  own_memory_.reset();
  send_buffers_.release();
  report_.reset();
  backend_.reset();
  if (failure_to_leave_) throw Error(*failure_to_leave_);
}

}  // namespace tensorferry::detail::moe
