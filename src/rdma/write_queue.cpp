#include "rdma/write_queue.h"

#include <unistd.h>

#include <cstdlib>

namespace tensorferry::detail {
namespace {

constexpr uint64_t kWordBytes = sizeof(uint64_t);

// `ranges` are keyed by their starts, and do not overlap each other.
template <class Ranges, class EndOf>
bool overlaps_any(const Ranges& ranges, uint64_t begin, uint64_t end, EndOf end_of) {
  const auto after = ranges.lower_bound(end);
  return after != ranges.begin() && end_of(*std::prev(after)) > begin;
}

}  // namespace

WriteQueue::WriteQueue(WriteNic& nic, bool reads_signals_back)
    : nic_(nic), reads_signals_back_(reads_signals_back), words_(nullptr, std::free) {
  static_assert((kMostWords + 1) * kWordBytes <= 4 * kKiB);
  const size_t bytes = getpagesize();
  words_.reset(static_cast<uint64_t*>(std::aligned_alloc(bytes, bytes)));
  if (!words_) throw std::bad_alloc();
  words_registration_ = nic.register_memory(reinterpret_cast<uint64_t>(words_.get()), bytes, false);
}

std::string WriteQueue::open(std::function<void(const Error&)> on_failure) {
  on_failure_ = std::move(on_failure);
  endpoint_ = nic_.worker->make_endpoint([this](const Error& failure) { shared_from_this()->fail_with(failure); });
  return endpoint_->address();
}

uint64_t WriteQueue::connect(const std::string& peer_address, uint64_t made_by_peer) {
  if (failure_) throw Error(*failure_);
  return nic_.worker->connect(*endpoint_, peer_address, made_by_peer);
}

RdmaLanes WriteQueue::lanes() const {
  if (failure_) throw Error(*failure_);
  return RdmaLanes(endpoint_->lanes());
}

uint32_t WriteQueue::add_target(std::string key, bool is_vram) {
  if (failure_) throw Error(*failure_);
  const uint32_t prepared_key = endpoint_->add_key(key);
  targets_.push_back({std::move(key), prepared_key, is_vram});
  return static_cast<uint32_t>(targets_.size() - 1);
}

void WriteQueue::put(uint32_t target, uint64_t destination, Source source, uint64_t length) {
  if (!failure_ && length > 0) waiting_.push_back({target, destination, length, std::move(source)});
}

void WriteQueue::store(uint32_t target, uint64_t destination, uint64_t value) {
  if (!failure_) waiting_.push_back({.target = target, .destination = destination, .value = value});
}

void WriteQueue::add(uint32_t target, uint64_t destination, uint64_t value) {
  if (!failure_) waiting_.push_back({.target = target, .destination = destination, .value = value, .adds = true});
}

void WriteQueue::post() {
  if (is_running_ || failure_ || is_idle()) return;
  is_running_ = true;
  if (const MaybeError failure = error_from([this] { start_round(); })) end_round(failure);
}

// Signals to one word become one, so that a counter keeps up with its kernel.
bool WriteQueue::take_signal(const Operation& signal, Signals& signals) {
  const auto earlier = signals.find(signal.destination);
  if (earlier == signals.end())
    return signals.size() < kMostWords && signals.emplace(signal.destination, signal).second;
  signal.adds ? void(earlier->second.value += signal.value) : void(earlier->second = signal);
  return true;
}

void WriteQueue::include(const Operation& operation, const Source& source, uint64_t length) {
  const Target& target = targets_[operation.target];
  writes_.push_back({operation.destination, source.address, length, source.registration.get(), target.prepared_key,
                     source.is_vram, operation.adds});
  if (sources_.empty() || sources_.back() != source.registration) sources_.push_back(source.registration);
  if (!target.is_vram || (operation.length == 0 && !reads_signals_back_)) return;
  read_back_ = {reinterpret_cast<uint64_t>(words_.get() + kMostWords), operation.destination, 1};
  read_back_target_ = operation.target;
}

void WriteQueue::start_round() {
  Signals signals = std::exchange(next_signals_, {});
  std::map<uint64_t, uint64_t> puts;  // The end of each, by its start.
  const auto is_claimed = [&](uint64_t begin, uint64_t end) {
    const auto end_of_word = [](const auto& signal) { return signal.first + kWordBytes; };
    return overlaps_any(puts, begin, end, [](const auto& put) { return put.second; }) ||
           overlaps_any(signals, begin, end, end_of_word) || overlaps_any(next_signals_, begin, end, end_of_word);
  };
  const uint64_t taken_before = taken_;
  for (; !waiting_.empty(); waiting_.pop_front(), ++taken_) {
    const Operation& next = waiting_.front();
    if (next.length == 0) {
      if (!take_signal(next, puts.empty() ? signals : next_signals_)) break;
      continue;
    }
    if (puts.size() == kMostPuts || is_claimed(next.destination, next.destination + next.length)) break;
    puts.emplace(next.destination, next.destination + next.length);
    include(next, next.source, next.length);
  }
  uint64_t* word = words_.get();
  for (const auto& [destination, signal] : signals) {
    *word = signal.value;
    include(signal, {reinterpret_cast<uint64_t>(word++), words_registration_}, kWordBytes);
  }
  visible_after_round_ = next_signals_.empty() ? taken_ : taken_before;
  nic_.worker->work_on(nic_.gpu, [this] {
    endpoint_->write(writes_, [self = shared_from_this()](const MaybeError& failure) {
      if (failure || self->failure_ || self->read_back_.length == 0) return self->end_round(failure);
      if (const MaybeError refusal = error_from([&self] { self->read_back(); })) self->end_round(refusal);
    });
  });
}

void WriteQueue::read_back() {
  const rdma::ReadBatch batch{{&read_back_, 1}, {words_registration_.get()}, {targets_[read_back_target_].key}};
  endpoint_->read(batch, std::bind_front(&WriteQueue::end_round, shared_from_this()));
}

void WriteQueue::end_round(const MaybeError& failure) {
  writes_.clear();
  sources_.clear();
  read_back_ = {};
  is_running_ = false;
  if (failure) return fail_with(*failure);
  if (!failure_) visible_ = visible_after_round_;
  post();
}

void WriteQueue::fail_with(const Error& failure) {
  const auto tell = std::move(on_failure_);
  close(failure);
  if (tell) tell(failure);
}

void WriteQueue::close(const Error& reason) {
  on_failure_ = nullptr;
  if (failure_) return;
  failure_ = reason;
  taken_ += waiting_.size();
  waiting_.clear();
  nic_.worker->work_on(nic_.gpu, [this] { endpoint_.reset(); });
}

}  // namespace tensorferry::detail
