#include "transports/ucx/rail.h"

namespace tensorferry::detail {
namespace {

constexpr uint64_t kMostSkippedEndpoints = 1024;

}  // namespace

UcxRail::UcxRail(Loop& agent_loop, std::shared_ptr<UcxWorker> worker, const Place& rail_place, Events events)
    : place(rail_place),
      agent_loop_(agent_loop),
      nic_loop_(worker->loop()),
      nearest_gpus_(worker->nic().gpus),
      events_(std::move(events)),
      worker_(std::move(worker)) {}

template <class Step>
void UcxRail::in_nic_loop(Step step) {
  auto guarded = [this, self = shared_from_this(), step = std::move(step)]() mutable {
    if (const MaybeError failure = error_from(step)) agent_loop_.post([this, self, failure] { report(*failure); });
  };
  &nic_loop_ == &agent_loop_ ? guarded() : nic_loop_.post(std::move(guarded));
}

template <class Step>
void UcxRail::in_agent_loop(Step step) {
  auto held = [self = shared_from_this(), step = std::move(step)]() mutable { step(); };
  &nic_loop_ == &agent_loop_ ? held() : agent_loop_.post(std::move(held));
}

void UcxRail::report(const Error& failure) {
  if (!is_closed_) events_.failed(*this, failure);
}

void UcxRail::connect(std::string peer_address, size_t peers_nics, uint64_t made_by_peer,
                      std::function<void(uint64_t)> connected) {
  connected_ = std::move(connected);
  in_nic_loop([this, address = std::move(peer_address), peers_nics, made_by_peer] {
    peers_nic_ = place.pair % peers_nics;
    const uint64_t made_before = worker_->endpoints_made(address);
    open_endpoint(address, made_by_peer);
    agent_loop_.post([this, self = shared_from_this(), made_before] {
      if (const auto tell = std::exchange(connected_, nullptr)) tell(made_before);
    });
  });
}

void UcxRail::open_endpoint(const std::string& peer_address, uint64_t made_by_peer) {
  // The peer has made endpoints for rails that were given up before its answer came.
  const uint64_t made = worker_->endpoints_made(peer_address);
  if (made_by_peer > made && made_by_peer - made <= kMostSkippedEndpoints) {
    for (uint64_t i = made; i < made_by_peer; ++i) worker_->connect(peer_address, [](const Error&) {});
  }
  arrivals_ = worker_->receive(place.id, [this](ucx::Arrival arrival) { take(std::move(arrival)); });
  endpoint_ = worker_->connect(peer_address,
                               [this](const Error& failure) { in_agent_loop([this, failure] { report(failure); }); });
}

void UcxRail::take(ucx::Arrival arrival) {
  if (!endpoint_) return;
  const auto self = shared_from_this();
  if (!std::exchange(has_heard_, true)) {
    std::vector<ucx::Lane> lanes;
    const MaybeError failure = error_from([&] { lanes = endpoint_->lanes(); });
    in_agent_loop([this, failure, lanes = std::move(lanes), is_paired = arrival.endpoint == endpoint_->handle()] {
      if (failure) return report(*failure);
      if (!is_closed_) events_.heard(*this, lanes, is_paired);
    });
  }
  in_agent_loop([this, arrival = std::move(arrival)]() mutable {
    if (!is_closed_) events_.arrived(*this, std::move(arrival));
  });
}

void UcxRail::send(uint64_t number, uint64_t acknowledged, ucx::SharedBytes bytes) {
  const size_t length = bytes ? bytes->size() : 0;
  ++unfinished_sends_;
  unsent_bytes_ += length;
  in_nic_loop([this, length, label = ucx::Label{place.id, number, acknowledged}, bytes = std::move(bytes)] {
    const auto done = [this, self = shared_from_this(), length](const MaybeError& failure) {
      in_agent_loop([this, length, failure] {
        --unfinished_sends_;
        unsent_bytes_ -= length;
        if (failure) return report(*failure);
        if (!is_closed_) events_.sent();
      });
    };
    worker_->work_on(nullptr, [&] { endpoint_->send(label, bytes, done); });
  });
}

void UcxRail::read(std::shared_ptr<const ReadSet> reads, Completion done) {
  const ReadSet* set = reads.get();
  reads_.emplace(next_read_, RunningRead{std::move(reads), std::move(done)});
  unfinished_read_bytes_ += set->bytes;
  in_nic_loop([this, set, id = next_read_++] {
    const auto self = shared_from_this();
    const auto ended = [this, self, id](const MaybeError& error) {
      in_agent_loop([this, id, error] { end_read(id, error); });
    };
    const MaybeError failure = error_from([&] {
      worker_->work_on(set->gpu, [&] { endpoint_->read(set->batch_for(place.own_nic, peers_nic_), ended); });
    });
    if (failure) agent_loop_.post([this, self, id, failure] { end_read(id, failure); });
  });
}

void UcxRail::end_read(uint64_t id, const MaybeError& error) {
  const auto ended = reads_.extract(id);
  unfinished_read_bytes_ -= ended.mapped().reads->bytes;
  if (error) report(*error);
  ended.mapped().done(error);
}

void UcxRail::close(std::shared_ptr<void> kept) {
  is_closed_ = true;
  connected_ = nullptr;
  kept_ = std::move(kept);
  in_nic_loop([this] {
    const auto self = shared_from_this();
    arrivals_ = {};
    if (endpoint_) {
      endpoint_->when_closed([this, self](const MaybeError&) { in_agent_loop([this] { kept_.reset(); }); });
    } else {
      agent_loop_.post([this, self] { kept_.reset(); });
    }
    endpoint_.reset();
    worker_.reset();
  });
}

}  // namespace tensorferry::detail
