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
  // For PyTorch's operators, whose arguments can be tensors and numbers but no Handle.
  static tensorferry::moe::Handle restore(tensorferry::moe::Exchange& exchange, const PastDispatch& dispatch);
  // Its arrays are not checked.
  static void summarize(tensorferry::moe::Exchange& exchange, const Summary& summary, tensorferry::moe::Stream stream);
};

}  // namespace tensorferry::detail::moe
