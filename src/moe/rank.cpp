#include "moe/rank.h"

#include <algorithm>
#include <limits>

#include "base/limits.h"
#include "base/settings.h"
#include "moe/cpu/host.h"
#include "moe/metrics.h"
#include "moe/protocol/peer_step.h"
#include "moe/rounds.h"
#include "net/metrics_endpoint.h"
#include "platform/gpu.h"

namespace tensorferry::detail::moe {
namespace {

using tensorferry::moe::kCpu;

constexpr uint64_t kMostMessageBytes = uint64_t{1} << 37;
constexpr uint64_t kControlBytes =
    round_up(WaitResults<Host>::kOffset + sizeof(WaitResults<Host>), alignof(InboxHeader));

uint64_t timeout_in_ns(Seconds timeout) {
  if (!(timeout.count() > 0)) fail(ErrorCode::InvalidArgument, "a timeout of {} s is not above 0", timeout.count());
  return std::chrono::nanoseconds(time_after(timeout, {}).time_since_epoch()).count();
}

std::unique_ptr<Backend> make_backend(const ExchangeOptions& options, int device) {
  if (device != kCpu) return make_gpu_backend(device, options.sm_budget, options.config.moe_early_start);
  // A host seldom has more than eight ranks.
  const unsigned share_of_cores = std::clamp(usable_cores() / std::min(options.shape.ranks, 8U), 1U, 8U);
  return make_cpu_backend(options.config.copy_threads != 0 ? options.config.copy_threads : share_of_cores);
}

}  // namespace

std::string name_of(const ExchangeOptions& options) { return fmt::format("{} rank {}", options.name, options.rank); }

Group group_for(const ExchangeOptions& options) {
  const uint64_t message_bytes = std::max(options.shape.message_bytes(), options.message_bytes);
  if (message_bytes > kMostMessageBytes) {
    fail(ErrorCode::LimitExceeded, "message_bytes is {}; the limit is {}", message_bytes, kMostMessageBytes);
  }
  if (options.rank >= options.shape.ranks) {
    fail(ErrorCode::InvalidArgument, "there is no rank {} among {}", options.rank, options.shape.ranks);
  }
  if (options.in_flight == 0 || options.in_flight > kMaxBufferSlots) {
    fail(ErrorCode::InvalidArgument, "in_flight is {}; it must be 1 or {}", options.in_flight, kMaxBufferSlots);
  }
  if (options.name.size() > kMaxNameBytes / 2) {
    fail(ErrorCode::LimitExceeded, "the name has {} bytes; the limit is {}", options.name.size(), kMaxNameBytes / 2);
  }
  detail::validate(options.config);
  return {.message_bytes = round_up<uint64_t>(message_bytes, kRowAlignment),
          .rank = options.rank,
          .ranks = options.shape.ranks,
          .slots = options.in_flight,
          .has_send_buffers = options.config.moe_send_buffer_mib != 0,
          .has_metrics = options.config.metrics_port.has_value(),
          .missing_weight = options.nan_for_missing ? std::numeric_limits<float>::quiet_NaN() : 0};
}

uint64_t buffer_bytes(const ExchangeOptions& options) {
  const Group group = group_for(options);
  const uint64_t boxes = options.link == Link::Network ? 2 * group.inbox_bytes() : group.inbox_bytes();
  const uint64_t staging_buffer = options.device == kCpu ? 0 : group.message_bytes;
  const uint64_t each_link = round_up(options.link == Link::Proxy ? staging_buffer : boxes, kChunkGranularity);
  return round_up(kControlBytes + group.inbox_bytes(), kChunkGranularity) + (group.ranks - 1) * each_link +
         SendBuffers::total_bytes(group, options.config);
}

Rank::Rank(const ExchangeOptions& options)
    : options_(options),
      group_(group_for(options)),
      device_(options.device ? *options.device : default_gpu().value_or(kCpu)),
      log_(name_of(options), options.config.log),
      backend_(make_backend(options, device_)),
      report_(backend_->allocate_on_host(sizeof(Report))),
      own_memory_(backend_->allocate(round_up(kControlBytes + group_.inbox_bytes(), kChunkGranularity))),
      spare_inboxes_(group_.ranks),
      links_(group_.ranks),
      ended_links_(group_.ranks) {
  group_.report = new (report_->data()) Report;
  group_.report->states[group_.rank] = static_cast<uint32_t>(RankState::Active);
  group_.control = reinterpret_cast<Control*>(own_memory_->data());
  std::byte* own_inbox = own_memory_->data() + kControlBytes;
  Control control{.timeout_ns = timeout_in_ns(options.timeout)};
  control.links[group_.rank] = {own_inbox, own_inbox, generations_, kFirstSequence, 0, RankState::Active};
  backend_->copy(own_memory_->data(), &control, sizeof control);
  reserve_inboxes();
  const std::string labels = spell_labels({{"exchange", options.name}, {"rank", std::to_string(options.rank)}});
  metrics_ = serve_metrics(options.config, [this, labels](Samples& samples) {
    reporter_.report(samples, labels);
    report_counters(*backend_, group_, samples, labels);
  });
}

Rank::~Rank() {
  const NoInterrupts scope;
  // Whoever interrupted close() has given up on its wait.
  if (has_left_) ignore_error([this] { release_ended_links(Clock::now()); });
  if (const MaybeError failure = error_from([this] { close(); })) log_(LogLevel::Error, "{}", failure->what());
}

Rank::Call::Call(Rank& rank, CallMutex& mutex) : rank_(rank) {
  rank.require_open();
  lock_ = std::unique_lock(mutex);
  rank.require_open();
}

Rank::Call::~Call() {
  lock_.unlock();
  if (!rank_.close_is_due_) return;
  const NoInterrupts scope;
  if (const MaybeError failure = error_from([this] { rank_.close(); }))
    rank_.log_(LogLevel::Error, "{}", failure->what());
}

void Rank::require_open() const {
  if (is_forked()) fail(ErrorCode::Released, "an exchange cannot be used in a forked child");
  if (closed_) fail(ErrorCode::Released, "the exchange is closed");
}

RankSet Rank::peers_among(std::span<const uint32_t> ranks) const {
  RankSet peers{};
  for (const uint32_t rank : ranks) {
    if (rank >= group_.ranks) fail(ErrorCode::InvalidArgument, "there is no rank {} among {}", rank, group_.ranks);
    peers = peers.with(rank);
  }
  return peers.without(group_.rank);
}

void Rank::require_eager(Stream stream, const char* call) const {
  if (backend_->is_capturing(stream)) fail(ErrorCode::InvalidArgument, "{} cannot be captured into a graph", call);
}

void Rank::run(const Command& command, Stream stream) {
  exclusively([&](Sequencer& sequencer) {
    sequencer.check_optional(command.mask, "words of the mask", sizeof(int32_t));
    backend_->run(command, stream);
  });
}

void Rank::wake_forwarders() {
  if (Network* network = running_network_) network->wake();
  if (Proxy* proxy = running_proxy_) proxy->wake();
}

void Rank::send(const std::shared_ptr<Operation>& operation, Stream stream) {
  if (Network* network = running_network_) network->wake_at_each_replay(stream);
  if (operation->dispatch) backend_->send(phase_for_message(*operation->dispatch, operation->shape, 0), stream);
  if (operation->combine) backend_->send(phase_for_message(*operation->combine, operation->shape, 0), stream);
  operation->sent_messages = 1;
  sequencer_.record_send(operation);
  wake_forwarders();
}

// It keeps every buffer slot in use, so that one round travels while another is written or read. After an interrupt it
// goes on where it stopped.
template <class Kind>
void Rank::finish(Operation& operation, const Kind& send_phase, const Kind& receive_phase, Stream stream) {
  const uint32_t messages = count_messages(send_phase, operation.shape);
  for (uint32_t& received = operation.received_messages; received < messages; ++received) {
    for (uint32_t& sent = operation.sent_messages; sent < std::min(messages, received + group_.slots); ++sent) {
      backend_->send(phase_for_message(send_phase, operation.shape, sent), stream);
    }
    backend_->receive(phase_for_message(receive_phase, operation.shape, received), stream);
    wake_forwarders();
  }
  operation.received = true;
}

void Rank::receive(Operation& operation, const Dispatch& phase, Stream stream) {
  if (phase.counts_only) {
    backend_->receive(phase_for_message(phase, operation.shape, 0), stream);
    return wake_forwarders();
  }
  finish(operation, *operation.dispatch, phase, stream);
  operation.dispatch->capacity = phase.capacity;
}

void Rank::receive(Operation& operation, const Combine& phase, Stream stream) {
  finish(operation, *operation.combine, phase, stream);
}

template <class Kind>
bool Rank::run_whole(const Operation& operation, WholeCall<Kind> call, Stream stream) {
  if (count_rounds(operation.shape) > 1) return false;
  return send_buffers_.run_reclaiming_next(call.send.exposure, stream, [&](uint32_t reclaims) {
    call.send.exposure.reclaims = call.receive.exposure.reclaims = reclaims;
    return backend_->run_as_one(call, stream);
  });
}

bool Rank::run_as_one(const std::shared_ptr<Operation>& operation, const Dispatch& receive_phase, Stream stream) {
  if (!run_whole(*operation, WholeCall<Dispatch>{*operation->dispatch, receive_phase}, stream)) return false;
  sequencer_.record_send(operation);
  operation->received = true;
  operation->dispatch->capacity = receive_phase.capacity;
  wake_forwarders();
  return true;
}

bool Rank::run_as_one(const std::shared_ptr<Operation>& operation, const Combine& receive_phase, Stream stream) {
  if (!run_whole(*operation, WholeCall<Combine>{*operation->combine, receive_phase}, stream)) return false;
  sequencer_.record_send(operation);
  operation->received = true;
  wake_forwarders();
  return true;
}

void Rank::set_masked(std::span<const uint32_t> ranks, bool masked, Stream stream) {
  const RankSet peers = peers_among(ranks);
  const std::vector<RankReport> reports = this->ranks();
  for (const uint32_t rank : ranks) {
    const RankState state = reports[rank].state;
    if (masked && rank == group_.rank) fail(ErrorCode::InvalidArgument, "rank {} cannot mask itself", rank);
    if (masked || rank == group_.rank) continue;
    if (!reports[rank].link) fail(ErrorCode::InvalidArgument, "cannot unmask rank {}: it is not connected", rank);
    if (is_dropped(state)) {
      fail(ErrorCode::Stale, "cannot unmask rank {}: {}; connect to it again", rank, why_dropped(state));
    }
  }
  run({.group = group_, .action = masked ? Command::Action::Mask : Command::Action::Unmask, .peers = peers}, stream);
}

void Rank::set_timeout(Seconds timeout, Stream stream) {
  run({.group = group_, .action = Command::Action::SetTimeout, .timeout_ns = timeout_in_ns(timeout)}, stream);
  timeout_ = timeout;
}

void Rank::read_mask(int32_t* mask, Stream stream) {
  if (mask == nullptr) fail(ErrorCode::InvalidArgument, "the words of the mask are missing");
  run({.group = group_, .action = Command::Action::ReadMask, .mask = mask}, stream);
}

std::shared_ptr<void> Rank::send_buffer(uint64_t bytes, Stream stream) {
  return exclusively([&](const Sequencer& sequencer) {
    sequencer.check_delivered(send_buffers_.next_buffer());
    return send_buffers_.hand_out(bytes, stream);
  });
}

void Rank::summarize(const Summary& summary, Stream stream) {
  exclusively([&](Sequencer&) { backend_->run(summary, stream); });
}

std::vector<RankReport> Rank::ranks() {
  require_open();
  const std::lock_guard lock(reports_mutex_);
  require_open();
  std::vector<RankReport> reports(group_.ranks);
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    reports[peer].state = reporter_.state_of(peer);
    if (!links_[peer]) continue;
    reports[peer].link = links_[peer]->kind;
    reports[peer].reason = links_[peer]->reason;
  }
  return reports;
}

void Rank::check() {
  require_open();
  const std::lock_guard lock(reports_mutex_);
  require_open();
  reporter_.check();
}

}  // namespace tensorferry::detail::moe
