#include "rdma/worker.h"

#include <sys/epoll.h>

namespace tensorferry::detail {
namespace {

constexpr auto kSpinAfterWork = 100us;
constexpr auto kLongestClose = 50ms;
constexpr auto kLongestBetweenLooks = 200ms;
constexpr uint64_t kMostSkippedEndpoints = 1024;

// UCX's pools pin about 83 MiB, and the staging buffers in use 36. If a pool cannot grow, UCX retries for ever.
// libfabric's message buffers take 0.5 MiB for each rail.
constexpr uint64_t kLockedBytesPerWorker = 128 * kMiB;

}  // namespace

RdmaWorker::RdmaWorker(Loop& loop, RdmaNic nic, const RdmaLibrary& library)
    : loop_(loop), nic_(std::move(nic)), pairs_in_order_(library.pairs_in_order) {
  if (nic_.pins_memory) reserve_.emplace(kLockedBytesPerWorker, "RDMA");
  native_ = nic_.context->make_worker([this](rdma::Arrival arrival) {
    const auto rail = rails_.find(arrival.label.rail);
    if (rail != rails_.end()) std::function(rail->second)(std::move(arrival));  // A copy, since it may end the rail.
  });
}

void RdmaWorker::begin_grant(Gpu* gpu) {
  if (gpu != nullptr) gpu_ = gpu;
  ++grants_;
}

void RdmaWorker::open() {
  if (!watch_ && native_->descriptor() >= 0) watch_ = loop_.watch(native_->descriptor(), EPOLLIN, [this] { wake(); });
  wake();
}

void RdmaWorker::expect_message() {
  if (!misses_events()) return;
  loop_.post([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->pay_attention();
  });
}

void RdmaWorker::pay_attention() {
  busy_at_ = Clock::now();
  wake();
}

std::unique_ptr<rdma::Endpoint> RdmaWorker::make_endpoint(std::function<void(const Error&)> on_failure) {
  return native_->make_endpoint(std::move(on_failure));
}

uint64_t RdmaWorker::connect(rdma::Endpoint& endpoint, const std::string& peer_address, uint64_t made_by_peer) {
  pay_attention();
  uint64_t made_before = 0;
  if (pairs_in_order_) {
    uint64_t& made = made_[sha256(peer_address)];
    made_before = made;
    // The peer has made endpoints for rails that were given up before its answer came.
    while (made < made_by_peer && made_by_peer - made <= kMostSkippedEndpoints) {
      ++made;
      make_endpoint([](const Error&) {})->connect(peer_address);
    }
    ++made;  // An attempt that fails counts, too.
  }
  endpoint.connect(peer_address);
  return made_before;
}

uint64_t RdmaWorker::made_for(const std::string& peer_address) const {
  const auto made = made_.find(sha256(peer_address));
  return made != made_.end() ? made->second : 0;
}

Loop::Subscription RdmaWorker::receive(uint64_t rail, std::function<void(rdma::Arrival)> on_arrival) {
  if (!rails_.emplace(rail, std::move(on_arrival)).second) fail(ErrorCode::Refused, "the rail's number is taken");
  return Loop::Subscription([this, rail] {
    rails_.erase(rail);
    pay_attention();  // Its endpoint is about to close.
  });
}

void RdmaWorker::work_on(Gpu* gpu, const Task& calls) {
  wake();
  if (gpu != nullptr) gpu_ = gpu;
  gpu != nullptr ? gpu->within_context(calls) : calls();
}

bool RdmaWorker::progress() {
  Gpu* gpu = gpu_;
  if (gpu == nullptr) return native_->progress();
  bool is_busy = false;
  gpu->within_context([&] { is_busy = native_->progress(); });
  return is_busy;
}

Activity RdmaWorker::poll(TimePoint now) {
  if (progress()) {
    busy_at_ = now;
    return Activity::Busy;
  }
  // Over shared memory, UCX never finishes closing an endpoint whose peer has left its queue full. Going idle drops a
  // worker that only the loop still holds.
  if (weak_from_this().use_count() == 1 && now - busy_at_ > kLongestClose) return Activity::Idle;
  // Not every transport raises an event when it can go on with a send.
  if (now - busy_at_ <= kSpinAfterWork || native_->has_operations() || grants_ > 0) return Activity::Waiting;
  return rest(now);
}

Activity RdmaWorker::rest(TimePoint now) {
  if (misses_events() && now - busy_at_ <= kAttention) return Activity::Waiting;
  bool is_armed = false;
  const auto arm = [&] { is_armed = native_->arm(); };
  Gpu* gpu = gpu_;
  gpu != nullptr ? gpu->within_context(arm) : arm();
  if (!is_armed) return Activity::Waiting;
  if (misses_events()) look_later(now);
  return Activity::Idle;
}

// For a message that the network has held up for longer than the peer's call for attention lasted. The loop is not
// woken unless there is one, since it would then spin.
void RdmaWorker::look_later(TimePoint now) {
  look_timer_ = {};
  if (rails_.empty()) return;
  look_timer_ = loop_.at(now + std::min<Clock::duration>((now - busy_at_) / 2, kLongestBetweenLooks), [this] {
    const auto self = shared_from_this();  // An arrival may end the last rail.
    progress() ? pay_attention() : look_later(Clock::now());
  });
}

}  // namespace tensorferry::detail
