#pragma once

#include <string>

#include "moe/protocol/phases.h"
#include "tensorferry/moe/exchange.h"

// Checks shapes, and derives the protocol's numbers from them.
namespace tensorferry::detail::moe {

using tensorferry::moe::Results;
using tensorferry::moe::Shape;
using tensorferry::moe::Tokens;

void validate(const Shape& shape);
std::string to_string(const Shape& shape);

uint32_t count_rounds(const Shape& shape);

// These are for one round. They read only what describes the rows, and none of the arrays.
Geometry dispatch_geometry(const Shape& shape, const Tokens& tokens);
Geometry repeat_geometry(const Shape& shape, const Tokens& tokens);
Geometry combine_geometry(const Shape& shape, const Results& results);
// For the message without rows that opens a dispatch with rounds.
Geometry totals_geometry(Geometry geometry, const Shape& shape);

// The longest message of a dispatch, and that of a combine or a repeated dispatch.
uint64_t most_dispatch_bytes(const Geometry& geometry);
uint64_t most_follow_up_bytes(const Geometry& geometry);

uint64_t routing_bytes_of_round(const Geometry& geometry);
Routing routing_in(void* memory, const Geometry& geometry);

}  // namespace tensorferry::detail::moe
