#pragma once

#include <cstdint>
#include <span>

namespace tensorferry::moe {

inline constexpr uint32_t kMaxLayers = 256;

// Where the replicas of a model's experts lie. A slot is a place for one expert's weights, and its number is what a
// dispatch takes for an id: slot s is on rank s / experts_per_rank, by the shape of the ExchangeOptions.
struct PlacementTable {
  uint32_t experts = 0;  // Of each layer. Each needs at least one slot.
  uint32_t layers = 1;
  // [layers, ranks * experts_per_rank] in host memory: the expert in each slot, or -1.
  std::span<const int64_t> expert_in_slot = {};
};

// What a layer's router chose.
struct ExpertChoices {
  uint64_t tokens = 0;
  uint32_t top_k = 0;
  const void* ids = nullptr;  // [tokens, top_k] experts, or -1, on the exchange's device.
  bool wide_ids = false;      // 64 bits instead of 32.
  uint32_t layer = 0;
};

}  // namespace tensorferry::moe
