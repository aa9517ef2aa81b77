// Sends the experts' rows back to their tokens' ranks. The packed layout first sums those of each token.
#include "moe/cuda/reduce.cuh"
#include "moe/cuda/spread.cuh"

namespace tensorferry::detail::moe::send_combine {

struct Shared {
  std::array<uint32_t, kMaxRanks + 1> rank_firsts;
  std::array<std::byte*, kMaxRanks> messages;
  Spread spread;
  Reduction reduction;
};

__device__ __forceinline__ void route(const Combine& half, Shared& shared, Chunk chunk, uint32_t item) {
  const uint32_t rank = rank_holding(shared.rank_firsts.data(), half.group.ranks, item);
  const uint32_t row = item - shared.rank_firsts[rank];
  const Term term = term_to_send(half, origins_of(half.geometry, half.routing, rank, row)[chunk.k()]);
  std::byte* message = shared.messages[rank];
  std::byte* output = message == nullptr ? nullptr : message + half.geometry.offset_of(row);
  if (half.geometry.layout == Layout::Packed) {
    shared.reduction.terms[threadIdx.x] = term;
    if (chunk.k() == 0) shared.reduction.outputs[chunk.row()] = output;
  } else {
    shared.spread.sources[threadIdx.x] = {term.row, nullptr};
    shared.spread.targets[threadIdx.x] = {output, nullptr};
  }
}

__device__ __forceinline__ void run(const Combine& half) {
  __shared__ Shared shared;
  const Geometry& geometry = half.geometry;
  await_previous_kernel();
  // The count does not depend on the wait, whose end differs between blocks if it fails: all must cut the same shares.
  if (const uint32_t rank = threadIdx.x; rank < half.group.ranks) {
    const MessageHeader header = combine_header(half, rank);
    const Turn<Device> turn = turn_to_send<Device>(half, rank);
    shared.rank_firsts[rank] = turn.message() == nullptr ? 0 : header.rows;
    std::byte* message = shared.messages[rank] = await(half.group, turn);
    if (blockIdx.x == 0 && message != nullptr) message_header(message) = header;
  }
  __syncthreads();
  admit_next_kernel();
  if (threadIdx.x < kWarp) sum_before_each(shared.rank_firsts.data(), half.group.ranks);
  __syncthreads();

  const Chunk chunk{geometry.layout == Layout::Packed ? geometry.top_k_bits : 0};
  const uint32_t terms = origins_per_return(geometry);
  const Span share = share_of_block(shared.rank_firsts[half.group.ranks]);
  for (uint32_t first = share.begin; first < share.end; first += chunk.most_rows()) {
    const uint32_t rows = lesser(share.end - first, chunk.most_rows());
    if (first != share.begin) __syncthreads();
    if (chunk.row() < rows && chunk.k() < terms) route(half, shared, chunk, first + chunk.row());
    __syncthreads();
    if (half.geometry.layout == Layout::Packed) {
      reduce_rows(geometry, shared.reduction, chunk, rows, terms);
    } else {
      spread_rows<false>(geometry, shared.spread, chunk, rows, 1, 0);
    }
  }
  if (finishes_half(half.group)) finish_sending<Device>(half, threadIdx.x);
}

}  // namespace tensorferry::detail::moe::send_combine

TENSORFERRY_KERNEL(tensorferry_send_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::send_combine::run(half);
}
