#pragma once

#include "moe/geometry.h"

// A call with rounds streams its tokens through buffers that hold only some of them. Each round is an ordinary
// operation for the next `tokens_per_round` tokens of every rank, with a routing of its own.
//
// A first dispatch opens with one more operation, which has only the totals. From those the receiver knows where each
// rank's rows begin in its output, and each round goes on where the last one ended. So the rows move straight to their
// places, in the same order as without rounds, and the host learns nothing that a graph could not replay.
//
// The routing is the header for the totals, and then that of each round.
namespace tensorferry::detail::moe {

// How many messages a call sends to each peer.
uint32_t count_messages(const Dispatch& call, const Shape& shape);
uint32_t count_messages(const Combine& call, const Shape& shape);

// The phase for one of them, from a phase that has all the call's tokens.
Dispatch phase_for_message(const Dispatch& call, const Shape& shape, uint32_t index);
Combine phase_for_message(const Combine& call, const Shape& shape, uint32_t index);

}  // namespace tensorferry::detail::moe
