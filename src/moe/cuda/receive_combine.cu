// Waits for every active rank, and sums the rows that came back for each of this rank's tokens.
#include "moe/cuda/links.cuh"
#include "moe/cuda/reduce.cuh"
#include "moe/protocol/combine.h"

namespace tensorferry::detail::moe::receive_combine {

struct Shared {
  std::array<std::byte*, kMaxRanks> messages;
  Reduction reduction;
};

__device__ __forceinline__ uint32_t choice_of_thread(const Combine& half, Chunk chunk, Span tokens) {
  return (tokens.begin + chunk.row()) * half.geometry.top_k + chunk.k();
}

__device__ __forceinline__ Home load_home(const Combine& half, Chunk chunk, Span tokens) {
  const bool is_row = chunk.row() < lesser(tokens.end - tokens.begin, chunk.most_rows());
  if (!is_row || chunk.k() >= half.geometry.top_k) return {};
  const uint32_t choice = choice_of_thread(half, chunk, tokens);
  if (half.weights != nullptr) prefetch(half.weights + choice);
  return {Device::load(&half.routing.homes[choice].bits)};
}

__device__ __forceinline__ void work(const Combine& half, Shared& shared) {
  const Chunk chunk = chunk_of_terms(half.geometry);
  Span left = Sharer().share_of(half.tokens);
  Home home = load_home(half, chunk, left);
  wait_at<kTurnsTaken>(blockDim.x);
  const std::byte* row = row_to_receive<Device>(half, shared.messages.data(), home);
  await_previous_kernel();

  while (left.begin < left.end) {
    const uint32_t rows = lesser(left.end - left.begin, chunk.most_rows());
    if (chunk.row() < rows) {
      shared.reduction.terms[threadIdx.x] = term_to_receive(half, home, row, choice_of_thread(half, chunk, left));
      const uint64_t token = left.begin + chunk.row();
      if (chunk.k() == 0) shared.reduction.outputs[chunk.row()] = half.out_rows + token * half.geometry.channel_bytes;
    }
    meet_workers(half.group);
    reduce_rows(half, shared.reduction, chunk, rows);
    if ((left.begin += rows) == left.end) break;
    home = load_home(half, chunk, left);
    row = row_to_receive<Device>(half, shared.messages.data(), home);
    meet_workers(half.group);
  }
  pass_by<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Combine& half, Shared& shared) {
  Turn<Device> turn;
  if (const uint32_t peer = peer_of_thread(half.group); has_peer(half.group)) {
    const Past past = past_with<Device>(half, peer);
    turn = await(half.group, turn_to_receive<Device>(half, peer, past));
    shared.messages[peer] = with_expected_rows(half, turn, past);
  }
  pass_by<kTurnsTaken>(blockDim.x);
  await_previous_kernel();
  conclude(half.group, turn, true, [&] { turn.record_receive(half.group); });
}

__device__ __forceinline__ void run(const Combine& half) {
  __shared__ Shared shared;
  is_worker(half.group) ? work(half, shared) : link(half, shared);
}

}  // namespace tensorferry::detail::moe::receive_combine

TENSORFERRY_KERNEL(tensorferry_receive_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::receive_combine::run(half);
}
