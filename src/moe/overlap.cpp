#include "moe/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace tensorferry::detail::moe {
namespace {

struct Extent {
  const void* start;
  uint64_t bytes;
};

bool overlap(Extent input, Extent output) {
  const auto read = reinterpret_cast<uintptr_t>(input.start);
  const auto written = reinterpret_cast<uintptr_t>(output.start);
  return read != 0 && written != 0 && read < written + output.bytes && written < read + input.bytes;
}

}  // namespace

bool overwrites_input(const Dispatch& phase) {
  const Geometry& geometry = phase.geometry;
  if (phase.tokens == 0) return false;
  const uint64_t capacity = phase.capacity;
  const uint64_t choices = uint64_t{phase.tokens} * geometry.top_k;
  const int64_t to_last = (phase.tokens - 1) * phase.input.scale_stride;
  const bool is_tiled = phase.scale_order == ScaleOrder::Tiles;
  const uint64_t tile_padding = is_tiled ? uint64_t{kTileRows} * geometry.experts_per_rank : 0;
  const std::array inputs{Extent{phase.input.rows, uint64_t{phase.tokens} * phase.input.row_bytes},
                          Extent{phase.input.scales + std::min<int64_t>(to_last, 0),
                                 static_cast<uint64_t>(std::abs(to_last)) + geometry.scale_bytes},
                          Extent{phase.ids, choices * (phase.wide_ids ? sizeof(int64_t) : sizeof(int32_t))},
                          Extent{phase.weights, choices * sizeof(float)}};
  const std::array outputs{Extent{phase.out_rows, capacity * geometry.channel_bytes},
                           Extent{phase.out_scales, (capacity + tile_padding) * geometry.scale_bytes},
                           Extent{phase.out_ids, capacity * geometry.top_k * sizeof(int32_t)},
                           Extent{phase.out_weights, capacity * geometry.top_k * sizeof(float)},
                           Extent{phase.out_source_tokens, capacity * sizeof(int32_t)},
                           Extent{phase.out_expert_counts, geometry.experts_per_rank * sizeof(int32_t)},
                           Extent{phase.out_rank_counts, geometry.ranks * sizeof(int32_t)}};
  return std::ranges::any_of(inputs, [&](Extent input) {
    return std::ranges::any_of(outputs, [&](Extent output) { return overlap(input, output); });
  });
}

bool overwrites_input(const Combine& phase, uint64_t result_rows) {
  return overlap({phase.input.rows, result_rows * phase.input.row_bytes},
                 {phase.out_rows, uint64_t{phase.tokens} * phase.geometry.sum_bytes()});
}

}  // namespace tensorferry::detail::moe
