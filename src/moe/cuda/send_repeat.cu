// The send phase of a repeated dispatch: writes each token to its return slots.
#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/wait_kernel.cuh"
#include "moe/protocol/repeat.h"

namespace tensorferry::detail::moe::send_repeat {

__device__ __forceinline__ void work(const Dispatch& phase, FanOut& fan_out, const PeerRows* peers) {
  const Chunk chunk{phase.geometry.top_k_bits};
  const Span share = Partitioner().share_of(phase.tokens);
  barrier_sync<kPeersSynced>(blockDim.x);
  await_previous_kernel();
#pragma unroll 1
  for (uint32_t first = share.begin; first < share.end; first += chunk.most_rows()) {
    const uint32_t rows = lesser(share.end - first, chunk.most_rows());
    if (threadIdx.x < round_up(rows << chunk.bits, kWarp)) {
      const uint32_t token = first + chunk.row();
      const bool is_choice = chunk.row() < rows && chunk.k() < phase.geometry.top_k;
      const Target target = is_choice ? repeat_choice(phase, peers, token, chunk.k()) : Target{};
      fan_out.add(chunk, phase.source_of(token), target);
    }
    sync_workers();
    fan_out_tokens(phase, fan_out, chunk, rows);
    sync_workers();
  }
  barrier_arrive<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void run(const Dispatch& phase) {
  __shared__ FanOut fan_out;
  run_send_phase<RepeatSend>(
      phase, [&](const PeerRows* peers) { work(phase, fan_out, peers); },
      [&](const PeerStep<Device>& step) { record_repeated_send(phase, step); });
}

}  // namespace tensorferry::detail::moe::send_repeat

TENSORFERRY_KERNEL(tensorferry_send_repeat, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::send_repeat::run(phase);
}
