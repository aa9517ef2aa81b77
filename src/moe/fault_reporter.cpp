#include "moe/fault_reporter.h"

#include <algorithm>
#include <utility>

#include "moe/cpu/host.h"

namespace tensorferry::detail::moe {
namespace {

struct FaultMessage {
  ErrorCode code;
  const char* sentence;
};

constexpr std::array<FaultMessage, static_cast<size_t>(Fault::Count)> kFaultMessages{{
    {ErrorCode::InvalidArgument, "a dispatch had an expert id out of range, and took it for -1"},
    {ErrorCode::LimitExceeded, "a dispatch brought more rows than its output holds, and did not deliver them"},
    {ErrorCode::LimitExceeded, "a combine left out a rank that had had no room for this rank's tokens"},
    {ErrorCode::Busy, "a graph was replayed while too many exchanges were in flight, so it dropped the other ranks"},
    {ErrorCode::Stale, "a handle was stale, so ranks were left out: it was received twice, or they have reconnected"},
    {ErrorCode::Timeout, "a combine's signals did not all come by the deadline, so it sent NaN for their rows"},
    {ErrorCode::Timeout, "a combine got rows of NaN from a rank whose signals did not all come by the deadline"},
    {ErrorCode::Stale,
     "a graph sent a send buffer again without asking for it anew, so peers may have read mixed rows"},
    {ErrorCode::PeerLost,
     "a rank gave up on this one while it read that rank's send buffer, so those rows may be wrong"},
}};

ErrorCode code_for(RankState state) {
  if (state == RankState::TimedOut) return ErrorCode::Timeout;
  return state == RankState::Mismatched ? ErrorCode::InvalidArgument : ErrorCode::PeerLost;
}

std::string describe_loss(uint32_t peer, RankState state) {
  return fmt::format("rank {} is masked: {}", peer,
                     is_dropped(state) ? why_dropped(state) : "connect has not made a new link to it");
}

}  // namespace

bool is_dropped(RankState state) { return state > RankState::Masked; }

const char* why_dropped(RankState state) {
  if (state == RankState::TimedOut) return "it missed the deadline";
  if (state == RankState::Mismatched)
    return "it made another call than this rank, or used another shape, format or handle";
  return "it left, gave up on this rank, or cannot be reached";
}

RankState FaultReporter::state_of(uint32_t peer) const {
  return static_cast<RankState>(Host::load(&group_.report->states[peer]));
}

void FaultReporter::poll() {
  const std::lock_guard lock(mutex_);
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    const RankState state = state_of(peer);
    if (is_expected_[peer] && !missed_[peer] && Host::load(&group_.report->left_out[peer]) != 0 &&
        Host::load(&group_.report->masked_by_caller[peer]) == 0) {
      note_loss(peer, RankState::Unconnected);
    }
    if (!is_dropped(state) || is_noted_[peer]) continue;
    note_loss(peer, state);
    is_noted_[peer] = true;
    ++masks_;
    if (state == RankState::TimedOut) ++timeouts_;
  }
  for (size_t fault = 0; fault < kFaultMessages.size(); ++fault) {
    if (Host::load(&group_.report->faults[fault]) == 0) continue;
    note(kFaultMessages[fault].code, kFaultMessages[fault].sentence);
    Host::store(&group_.report->faults[fault], 0U);
    if ((warned_faults_ >> fault & 1) == 0) log_(LogLevel::Warning, "{}", kFaultMessages[fault].sentence);
    warned_faults_ |= 1U << fault;
  }
  if (layers_ != 0) poll_placement();
}

void FaultReporter::watch_placement(UnservedExperts unserved, uint32_t layers, uint32_t experts) {
  poll();
  const std::lock_guard lock(mutex_);
  for (uint32_t& left_out : group_.report->left_out) Host::store(&left_out, 0U);
  unserved_ = unserved;
  layers_ = layers;
  experts_ = experts;
}

void FaultReporter::poll_placement() {
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    if (Host::load(&group_.report->left_out[peer]) == 0) continue;
    Host::store(&group_.report->left_out[peer], 0U);
    note(ErrorCode::PeerLost, fmt::format("a dispatch left out its tokens for rank {}, which was not active", peer));
  }
  // Cleared first, so that an expert which is named during the search sets it again.
  if (Host::load(unserved_.any) == 0 || std::atomic_ref(*unserved_.any).exchange(0) == 0) return;
  for (uint32_t index = 0; index < layers_ * experts_; ++index) {
    if (Host::load(&unserved_.each[index]) == 0) continue;
    Host::store(&unserved_.each[index], 0U);
    unchecked_experts_.insert(index);
  }
  if (!std::exchange(has_warned_of_experts_, true)) {
    log_(LogLevel::Warning, "tokens needed an expert that has no replica on an active rank");
  }
}

void FaultReporter::note_unserved() {
  constexpr size_t kMostNamed = 8;
  std::string names;
  size_t named = 0;
  for (const uint32_t index : unchecked_experts_) {
    if (named == kMostNamed) break;
    names += fmt::format("{}expert {} of layer {}", named++ == 0 ? "" : ", ", index % experts_, index / experts_);
  }
  if (named < unchecked_experts_.size()) names += fmt::format(" and {} more", unchecked_experts_.size() - named);
  note(ErrorCode::PeerLost, "no active rank had a replica of " + names);
  unchecked_experts_.clear();
}

void FaultReporter::note(ErrorCode code, const std::string& sentence) {
  if (!first_code_) first_code_ = code;
  if (std::count(unchecked_.begin(), unchecked_.end(), sentence) == 0) unchecked_.push_back(sentence);
}

void FaultReporter::note_loss(uint32_t peer, RankState state) {
  const std::string sentence = describe_loss(peer, state);
  note(code_for(state), sentence);
  missed_[peer] = state;
  log_(LogLevel::Warning, "{}", sentence);
}

void FaultReporter::check() {
  poll();
  const std::lock_guard lock(mutex_);
  bool lasts = false;
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) {
    const std::optional<RankState> state = missed_[peer];
    if (!state || Host::load(&group_.report->masked_by_caller[peer]) != 0) continue;
    note(code_for(*state), describe_loss(peer, *state));
    lasts = true;
  }
  if (!unchecked_experts_.empty()) note_unserved();
  if (!first_code_) return;
  std::string message;
  for (const std::string& sentence : unchecked_) message += (message.empty() ? "" : "; ") + sentence;
  if (lasts) message += "; to go on without a rank, mask or disconnect it";
  const Error error(*first_code_, message);
  unchecked_.clear();
  first_code_.reset();
  throw Error(error);
}

void FaultReporter::report(Samples& samples, const std::string& labels) {
  poll();
  const std::lock_guard lock(mutex_);
  double masked = 0;
  for (uint32_t peer = 0; peer < group_.ranks; ++peer) masked += state_of(peer) >= RankState::Masked ? 1 : 0;
  samples.add("tensorferry_moe_masked_ranks", "Ranks that this rank leaves out at present.", labels, masked);
  samples.add("tensorferry_moe_masks_total", "Times that this rank masked another without being told to.", labels,
              static_cast<double>(masks_));
  samples.add("tensorferry_moe_timeouts_total", "Times that another rank missed the deadline.", labels,
              static_cast<double>(timeouts_));
}

void FaultReporter::unlink(uint32_t peer, bool was_active) {
  const std::lock_guard lock(mutex_);
  is_noted_[peer] = false;
  if (was_active && !missed_[peer]) missed_[peer] = RankState::Unconnected;
}

void FaultReporter::expect(uint32_t peer) {
  const std::lock_guard lock(mutex_);
  is_expected_[peer] = true;
}

void FaultReporter::forget(uint32_t peer) {
  const std::lock_guard lock(mutex_);
  is_expected_[peer] = false;
  missed_[peer].reset();
}

}  // namespace tensorferry::detail::moe
