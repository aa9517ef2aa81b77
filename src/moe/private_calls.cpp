#include "moe/private_calls.h"

#include "moe/rank.h"
#include "platform/trace.h"

namespace tensorferry::detail::moe {
namespace {

// Later rounds would read the input after the send phase has ended.
void require_one_round(const Shape& shape, const char* call) {
  if (count_rounds(shape) == 1) return;
  fail(ErrorCode::InvalidArgument, "{} takes no shape with several rounds; use the whole call", call);
}

// Sends the operation that `plan(sequencer)` gives.
template <class Plan>
std::shared_ptr<Operation> send_planned(Rank& rank, const void* output_rows, Stream stream, Plan plan) {
  return rank.exclusively([&](const Sequencer& sequencer) {
    std::shared_ptr<Operation> operation = plan(sequencer);
    sequencer.plan_output(*operation, output_rows);
    rank.send(operation, stream);
    return operation;
  });
}

}  // namespace

PrivateCalls::Handle PrivateCalls::send_dispatch(Exchange& exchange, const Shape& shape, const Tokens& tokens,
                                                 void* routing, Stream stream, bool rows_stay,
                                                 const void* output_rows) {
  const TraceScope trace("send_dispatch");
  return Handle(send_planned(*exchange.rank_, output_rows, stream, [&](const Sequencer& sequencer) {
    auto operation = sequencer.plan_dispatch(shape, tokens, routing, rows_stay);
    if (!rows_stay) require_one_round(shape, "send_dispatch");
    return operation;
  }));
}

PrivateCalls::Handle PrivateCalls::send_repeated_dispatch(Exchange& exchange, const Handle& dispatch,
                                                          const Tokens& tokens, Stream stream,
                                                          const void* output_rows) {
  const TraceScope trace("send_repeated_dispatch");
  return Handle(send_planned(*exchange.rank_, output_rows, stream, [&](const Sequencer& sequencer) {
    auto operation = sequencer.plan_repeat(*dispatch.operation_, tokens);
    require_one_round(operation->shape, "send_repeated_dispatch");
    return operation;
  }));
}

PrivateCalls::Handle PrivateCalls::send_combine(Exchange& exchange, const Handle& dispatch, const Results& results,
                                                Stream stream, bool rows_stay, const float* weights,
                                                const void* output_rows) {
  const TraceScope trace("send_combine");
  return Handle(send_planned(*exchange.rank_, output_rows, stream, [&](const Sequencer& sequencer) {
    auto operation = sequencer.plan_combine(*dispatch.operation_, results, rows_stay, weights);
    require_one_round(operation->shape, "send_combine");
    return operation;
  }));
}

PrivateCalls::Handle PrivateCalls::restore(Exchange& exchange, const PastDispatch& dispatch) {
  return Handle(exchange.rank_->exclusively([&](const Sequencer& sequencer) { return sequencer.restore(dispatch); }));
}

void PrivateCalls::summarize(Exchange& exchange, const Summary& summary, Stream stream) {
  exchange.rank_->summarize(summary, stream);
}

}  // namespace tensorferry::detail::moe
