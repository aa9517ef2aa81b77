// Waits for every active rank, and copies each token from its message to its rows in the output.
#include "moe/cuda/spread.cuh"

namespace tensorferry::detail::moe::receive_dispatch {

struct Shared {
  std::array<uint32_t, kMaxExperts> within_expert;
  std::array<uint32_t, kMaxExpertsPerRank + 1> expert_firsts;
  std::array<uint32_t, kMaxRanks + 1> rank_firsts;
  std::array<uint32_t, kMaxRanks> returns;
  std::array<std::byte*, kMaxRanks> messages;
  Spread spread;

  __device__ Placement placement() const { return {rank_firsts.data(), expert_firsts.data(), within_expert.data()}; }
};

// Every block works this out for itself, and the first one tells the caller.
__device__ __forceinline__ void place_all(const Dispatch& half, Shared& shared) {
  const Geometry& geometry = half.geometry;
  const bool publish = blockIdx.x == 0;
  // The last threads take the headers, so that these loads and those of the counts overlap.
  if (const uint32_t rank = blockDim.x - 1 - threadIdx.x; rank < half.group.ranks) {
    const MessageHeader header = read_header<Device>(half, rank, shared.messages[rank]);
    shared.rank_firsts[rank] = header.rows;
    shared.returns[rank] = header.returns;
    if (publish && rank < geometry.ranks && half.out_rank_counts != nullptr) half.out_rank_counts[rank] = header.rows;
  }
  for (uint32_t cell = threadIdx.x; cell < geometry.experts(); cell += blockDim.x) {
    const uint32_t rank = geometry.rank_of(cell);
    std::byte* message = shared.messages[rank];
    shared.within_expert[cell] =
        message == nullptr ? 0 : expert_counts_in(message)[cell - rank * geometry.experts_per_rank];
  }
  __syncthreads();
  if (threadIdx.x >= blockDim.x - kWarp) sum_before_each(shared.rank_firsts.data(), geometry.ranks);
  const bool is_packed = geometry.layout == Layout::Packed;
  for (uint32_t expert = threadIdx.x; expert < geometry.experts_per_rank; expert += blockDim.x) {
    const uint32_t extent = extent_of_expert(geometry, place_ranks(half, expert, shared.within_expert.data(), publish));
    shared.expert_firsts[expert] = is_packed ? extent : expert * extent;
  }
  __syncthreads();
  if (!is_packed) return;
  if (threadIdx.x < kWarp) sum_before_each(shared.expert_firsts.data(), geometry.experts_per_rank);
  __syncthreads();
}

__device__ __forceinline__ void route(const Dispatch& half, Shared& shared, Chunk chunk, uint32_t item) {
  const Geometry& geometry = half.geometry;
  const uint32_t rank = rank_holding(shared.rank_firsts.data(), geometry.ranks, item);
  const uint32_t slot = item - shared.rank_firsts[rank];
  std::byte* sent = shared.messages[rank] + geometry.offset_of(slot);
  const Choice choice = choices_in(geometry, sent)[chunk.k()];
  shared.spread.targets[threadIdx.x] =
      target_in_output(half, place_choice(half, shared.placement(), rank, slot, chunk.k(), choice));
  if (chunk.k() == 0) shared.spread.sources[chunk.row()] = source_of_arrival(half, rank, sent, choice.token);
}

__device__ __forceinline__ void withhold_all(const Dispatch& half, Shared& shared) {
  __syncthreads();
  if (threadIdx.x <= half.geometry.ranks) shared.rank_firsts[threadIdx.x] = 0;
  if (threadIdx.x < half.geometry.ranks && shared.returns[threadIdx.x] != 0) shared.returns[threadIdx.x] = kWithheld;
  for (uint32_t index = threadIdx.x; blockIdx.x == 0 && index < half.geometry.experts(); index += blockDim.x) {
    retract_counts<Device>(half, index);
  }
  __syncthreads();
}

__device__ __forceinline__ void deliver(const Dispatch& half, Shared& shared) {
  const Geometry& geometry = half.geometry;
  const Chunk chunk{geometry.top_k_bits};
  if (overflows(half, shared.placement())) withhold_all(half, shared);
  const Span share = share_of_block(shared.rank_firsts[geometry.ranks]);
  const uint32_t targets = geometry.has_expert_rows() ? geometry.top_k : 1;
  Span raw{0, 0};  // This rank's own tokens, where nobody has quantised them yet.
  if (half.bypass && half.quantizes()) {
    raw = {shared.rank_firsts[half.group.rank], shared.rank_firsts[half.group.rank + 1]};
  }
  for (uint32_t first = share.begin; first < share.end;) {
    const bool is_raw = first >= raw.begin && first < raw.end;
    const uint32_t boundary = is_raw ? raw.end : first < raw.begin ? raw.begin : share.end;
    const uint32_t rows = lesser(lesser(boundary, share.end) - first, chunk.most_rows());
    if (first != share.begin) __syncthreads();
    if (chunk.row() < rows && chunk.k() < geometry.top_k) route(half, shared, chunk, first + chunk.row());
    __syncthreads();
    if (is_raw) {
      spread_rows<true>(geometry, shared.spread, chunk, rows, targets, half.out_scale_stride());
    } else {
      spread_rows<false>(geometry, shared.spread, chunk, rows, targets, half.out_scale_stride());
    }
    first += rows;
  }
  if (geometry.has_expert_rows()) return;
  for (uint32_t index = blockIdx.x * blockDim.x + threadIdx.x; index < half.capacity * geometry.top_k;
       index += gridDim.x * blockDim.x) {
    blank_if_unused(half, shared.rank_firsts.data(), index);
  }
}

__device__ __forceinline__ void run(const Dispatch& half) {
  __shared__ Shared shared;
  await_previous_kernel();
  if (threadIdx.x < half.group.ranks) {
    shared.messages[threadIdx.x] = await(half.group, turn_to_receive<Device>(half, threadIdx.x));
  }
  __syncthreads();
  admit_next_kernel();
  place_all(half, shared);
  if (!half.counts_only) deliver(half, shared);
  if (finishes_half(half.group)) finish_receiving<Device>(half, threadIdx.x, shared.returns[threadIdx.x]);
}

}  // namespace tensorferry::detail::moe::receive_dispatch

TENSORFERRY_KERNEL(tensorferry_receive_dispatch, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::receive_dispatch::run(half);
}
