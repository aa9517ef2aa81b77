// Waits for every active rank, and sums the rows that came back for each of this rank's tokens.
#include "moe/cuda/reduce.cuh"

namespace tensorferry::detail::moe::receive_combine {

struct Shared {
  std::array<std::byte*, kMaxRanks> messages;
  Reduction reduction;
};

struct Expected {
  Home home;
  float weight = 1;
};

__device__ __forceinline__ Expected load_expected(const Combine& half, Chunk chunk, uint32_t first, uint32_t end) {
  const uint32_t token = first + chunk.row();
  if (chunk.row() >= chunk.most_rows() || token >= end || chunk.k() >= half.geometry.top_k) return {};
  const uint32_t index = token * half.geometry.top_k + chunk.k();
  return {half.routing.homes[index], half.weights == nullptr ? 1 : half.weights[index]};
}

__device__ __forceinline__ void run(const Combine& half) {
  __shared__ Shared shared;
  const Geometry& geometry = half.geometry;
  const Chunk chunk{geometry.top_k_bits};
  const Span share = share_of_block(half.tokens);
  await_previous_kernel();
  Expected expected = load_expected(half, chunk, share.begin, share.end);
  if (const uint32_t rank = threadIdx.x; rank < half.group.ranks) {
    std::byte* message = await(half.group, turn_to_receive<Device>(half, rank));
    shared.messages[rank] = with_expected_rows<Device>(half, rank, message);
  }

  for (uint32_t first = share.begin; first < share.end; first += chunk.most_rows()) {
    const uint32_t rows = lesser(share.end - first, chunk.most_rows());
    __syncthreads();
    admit_next_kernel();
    if (chunk.row() < rows) {
      shared.reduction.terms[threadIdx.x] =
          term_to_receive(half, shared.messages.data(), expected.home, expected.weight);
      const uint64_t token = first + chunk.row();
      if (chunk.k() == 0) shared.reduction.outputs[chunk.row()] = half.out_rows + token * geometry.channel_bytes;
    }
    __syncthreads();
    expected = load_expected(half, chunk, first + rows, share.end);
    reduce_rows(geometry, shared.reduction, chunk, rows, geometry.top_k);
  }
  if (finishes_half(half.group)) finish_receiving<Device>(half, threadIdx.x);
}

}  // namespace tensorferry::detail::moe::receive_combine

TENSORFERRY_KERNEL(tensorferry_receive_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::receive_combine::run(half);
}
