#include "tensorferry/moe/exchange.h"

#include "moe/overlap.h"
#include "moe/rank.h"
#include "platform/trace.h"

namespace tensorferry::moe {

using detail::moe::PrivateCalls;
using detail::moe::Sequencer;

namespace {

// An interrupted caller needs the handle, since the peers have its message already.
template <class Receive>
void finish_whole_call(const Handle& sent, Receive receive) {
  try {
    receive();
  } catch (detail::moe::Interrupted& interrupted) {
    interrupted.sent = sent;
    throw;
  }
}

}  // namespace

uint64_t ExchangeOptions::buffer_bytes() const { return detail::moe::buffer_bytes(*this); }

Exchange::Exchange(const ExchangeOptions& options) : rank_(std::make_unique<detail::moe::Rank>(options)) {}

Exchange::~Exchange() {
  // A forked child has none of the threads that its destructor would wait for.
  if (rank_->is_forked()) [[maybe_unused]]
    const detail::moe::Rank* kept = rank_.release();
}

int Exchange::device() const { return rank_->device(); }

void Exchange::connect(std::span<const uint32_t> ranks, Stream stream, bool active, Seconds timeout) {
  rank_->connect(ranks, stream, active, timeout);
}

void Exchange::disconnect(std::span<const uint32_t> ranks, Stream stream) { rank_->disconnect(ranks, stream); }

void Exchange::set_masked(std::span<const uint32_t> ranks, bool masked, Stream stream) {
  rank_->set_masked(ranks, masked, stream);
}

void Exchange::set_timeout(Seconds timeout, Stream stream) { rank_->set_timeout(timeout, stream); }

void Exchange::read_mask(int32_t* mask, Stream stream) { rank_->read_mask(mask, stream); }

std::shared_ptr<void> Exchange::send_buffer(uint64_t bytes, Stream stream) { return rank_->send_buffer(bytes, stream); }

void Exchange::set_placement(const PlacementTable& table, Stream stream) {
  rank_->exclusively([&](const Sequencer&) { rank_->placement().set(table, stream); });
}

void Exchange::find_slots(const ExpertChoices& choices, void* slots, Stream stream) {
  rank_->exclusively([&](const Sequencer&) { rank_->placement().find_slots(choices, slots, stream); });
}

void Exchange::read_load(int64_t* load, bool reset, Stream stream) {
  rank_->exclusively([&](const Sequencer&) { rank_->placement().read_load(load, reset, stream); });
}

std::vector<RankReport> Exchange::ranks() const { return rank_->ranks(); }

void Exchange::check() { rank_->check(); }

void Exchange::close() { rank_->close(); }

Handle Exchange::dispatch(const Shape& shape, const Tokens& tokens, void* routing, const Arrivals& arrivals,
                          Stream stream) {
  const detail::TraceScope trace("dispatch");
  return rank_->exclusively([&](const Sequencer& sequencer) {
    auto operation = sequencer.plan_dispatch(shape, tokens, routing, true);
    auto receive_phase = sequencer.plan_receive(*operation, arrivals);
    if (receive_phase.bypass && overwrites_input(receive_phase))
      operation->dispatch->bypass = receive_phase.bypass = false;
    Handle sent(operation);
    if (rank_->run_as_one(operation, receive_phase, stream)) return sent;
    rank_->send(operation, stream);
    finish_whole_call(sent, [&] { rank_->receive(*operation, receive_phase, stream); });
    return sent;
  });
}

void Exchange::combine(const Handle& dispatch, const Results& results, const Sums& sums, Stream stream) {
  const detail::TraceScope trace("combine");
  rank_->exclusively([&](const Sequencer& sequencer) {
    const auto operation = sequencer.plan_combine(*dispatch.operation_, results, true);
    auto receive_phase = sequencer.plan_receive(*operation, sums);
    if (overwrites_input(receive_phase, operation->result_rows)) {
      operation->combine->bypass = receive_phase.bypass = false;
    }
    if (rank_->run_as_one(operation, receive_phase, stream)) return;
    rank_->send(operation, stream);
    finish_whole_call(Handle(operation), [&] { rank_->receive(*operation, receive_phase, stream); });
  });
}

void Exchange::repeat_dispatch(const Handle& dispatch, const Tokens& tokens, const Arrivals& arrivals, Stream stream) {
  const detail::TraceScope trace("repeat_dispatch");
  rank_->exclusively([&](const Sequencer& sequencer) {
    const auto operation = sequencer.plan_repeat(*dispatch.operation_, tokens);
    const auto receive_phase = sequencer.plan_receive(*operation, arrivals);
    rank_->send(operation, stream);
    finish_whole_call(Handle(operation), [&] { rank_->receive(*operation, receive_phase, stream); });
  });
}

Handle Exchange::send_repeated_dispatch(const Handle& dispatch, const Tokens& tokens, Stream stream) {
  return PrivateCalls::send_repeated_dispatch(*this, dispatch, tokens, stream, nullptr);
}

Handle Exchange::send_dispatch(const Shape& shape, const Tokens& tokens, void* routing, Stream stream, bool rows_stay) {
  return PrivateCalls::send_dispatch(*this, shape, tokens, routing, stream, rows_stay, nullptr);
}

void Exchange::count_dispatch(const Handle& dispatch, int32_t* expert_counts, int32_t* rank_counts, Stream stream) {
  const detail::TraceScope trace("count_dispatch");
  rank_->exclusively([&](const Sequencer& sequencer) {
    rank_->receive(*dispatch.operation_, sequencer.plan_count(*dispatch.operation_, expert_counts, rank_counts),
                   stream);
  });
}

void Exchange::receive_dispatch(const Handle& dispatch, const Arrivals& arrivals, Stream stream) {
  const detail::TraceScope trace("receive_dispatch");
  rank_->exclusively([&](const Sequencer& sequencer) {
    rank_->receive(*dispatch.operation_, sequencer.plan_receive(*dispatch.operation_, arrivals), stream);
  });
}

Handle Exchange::send_combine(const Handle& dispatch, const Results& results, Stream stream, bool rows_stay) {
  return send_combine(dispatch, results, stream, rows_stay, nullptr);
}

Handle Exchange::send_combine(const Handle& dispatch, const Results& results, Stream stream, bool rows_stay,
                              const float* weights) {
  return PrivateCalls::send_combine(*this, dispatch, results, stream, rows_stay, weights, nullptr);
}

void Exchange::receive_combine(const Handle& combine, const Sums& sums, Stream stream) {
  const detail::TraceScope trace("receive_combine");
  rank_->exclusively([&](const Sequencer& sequencer) {
    rank_->receive(*combine.operation_, sequencer.plan_receive(*combine.operation_, sums), stream);
  });
}

}  // namespace tensorferry::moe
