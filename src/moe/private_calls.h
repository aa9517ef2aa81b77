#pragma once

#include "moe/protocol/summary.h"
#include "tensorferry/moe/exchange.h"

namespace tensorferry::detail::moe {

// All that the host knows of a dispatch that has been received. The rest is in its routing, which may have been copied.
struct PastDispatch {
  tensorferry::moe::Shape shape;
  void* routing = nullptr;
  uint32_t tokens = 0;
  uint32_t capacity = 0;
  bool has_weights = false;
};

// What the Python package needs beyond the public calls.
struct PrivateCalls {
  using Exchange = tensorferry::moe::Exchange;
  using Handle = tensorferry::moe::Handle;
  using Stream = tensorferry::moe::Stream;

  // The send phases, for a caller that has fixed the rows of the output already. If those lie in a send buffer, they
  // are checked before anything is sent, and the buffer can be neither sent nor handed out until the receive phase.
  static Handle send_dispatch(Exchange& exchange, const tensorferry::moe::Shape& shape,
                              const tensorferry::moe::Tokens& tokens, void* routing, Stream stream, bool rows_stay,
                              const void* output_rows);
  static Handle send_repeated_dispatch(Exchange& exchange, const Handle& dispatch,
                                       const tensorferry::moe::Tokens& tokens, Stream stream, const void* output_rows);
  static Handle send_combine(Exchange& exchange, const Handle& dispatch, const tensorferry::moe::Results& results,
                             Stream stream, bool rows_stay, const float* weights, const void* output_rows);

  // For PyTorch's operators, whose arguments can be tensors and numbers but no Handle.
  static Handle restore(Exchange& exchange, const PastDispatch& dispatch);
  // Its arrays are not checked.
  static void summarize(Exchange& exchange, const Summary& summary, Stream stream);
};

}  // namespace tensorferry::detail::moe
