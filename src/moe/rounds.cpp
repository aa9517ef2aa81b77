#include "moe/rounds.h"

#include <algorithm>

namespace tensorferry::detail::moe {
namespace {

// An array that the call lacks stays null.
template <class Element>
void advance(Element*& array, int64_t elements) {
  if (array != nullptr) array += elements;
}

Routing routing_of_round(const Phase& call, uint32_t round) {
  auto* first = reinterpret_cast<std::byte*>(call.routing.header + 1);
  return routing_in(first + round * routing_bytes_of_round(call.geometry), call.geometry);
}

// Gives where this rank's tokens for the round begin, or 0 if it has none.
int64_t narrow_to_round(Phase& phase, uint32_t round) {
  const uint32_t first = std::min(phase.tokens, round * phase.geometry.max_tokens);
  phase.tokens = std::min(phase.tokens - first, phase.geometry.max_tokens);
  phase.routing = routing_of_round(phase, round);
  return phase.tokens == 0 ? 0 : first;
}

}  // namespace

uint32_t count_messages(const Dispatch& call, const Shape& shape) {
  const uint32_t rounds = count_rounds(shape);
  return rounds == 1 || call.repeats ? rounds : rounds + 1;
}

uint32_t count_messages(const Combine& /*call*/, const Shape& shape) { return count_rounds(shape); }

Dispatch phase_for_message(const Dispatch& call, const Shape& shape, uint32_t index) {
  Dispatch phase = call;
  if (count_rounds(shape) == 1) return phase;
  if (!call.repeats && index == 0) {
    phase.totals_only = true;
    phase.geometry = totals_geometry(call.geometry, shape);
    return phase;
  }
  const uint32_t round = call.repeats ? index : index - 1;
  const int64_t first = narrow_to_round(phase, round);
  advance(phase.input.rows, first * call.input.row_bytes);
  advance(phase.input.scales, first * call.input.scale_stride);
  if (call.repeats) return phase;
  advance(phase.weights, first * shape.top_k);
  phase.ids = call.id_of(first * shape.top_k);
  phase.first_token = round * call.geometry.max_tokens;  // Other ranks may have tokens where this one has none.
  phase.previous = round == 0 ? call.routing.header : routing_of_round(call, round - 1).header;
  phase.out_expert_counts = phase.out_rank_counts = nullptr;  // They came with the totals.
  phase.out_ranges = nullptr;
  return phase;
}

Combine phase_for_message(const Combine& call, const Shape& shape, uint32_t index) {
  Combine phase = call;
  if (count_rounds(shape) == 1) return phase;
  const int64_t first = narrow_to_round(phase, index);
  advance(phase.out_rows, first * call.geometry.sum_bytes());
  for (const std::byte*& bias : phase.biases) advance(bias, first * call.geometry.sum_bytes());
  advance(phase.out_carried_weights, first * shape.top_k);
  return phase;
}

}  // namespace tensorferry::detail::moe
