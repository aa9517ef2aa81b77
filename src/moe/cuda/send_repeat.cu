// The send phase of a repeated dispatch: writes each token to its return slots.
#include "moe/cuda/fan_out.cuh"
#include "moe/cuda/links.cuh"
#include "moe/protocol/repeat.h"

namespace tensorferry::detail::moe::send_repeat {

struct Shared {
  std::array<std::byte*, kMaxRanks> messages;
  FanOut fan_out;
};

__device__ __forceinline__ void work(const Dispatch& phase, Shared& shared) {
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
      const Target target = is_choice ? repeat_choice(phase, shared.messages.data(), token, chunk.k()) : Target{};
      shared.fan_out.add(chunk, phase.source_of(token), target);
    }
    sync_workers(phase.group);
    fan_out_tokens(phase, shared.fan_out, chunk, rows);
    sync_workers(phase.group);
  }
  barrier_arrive<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& phase, Shared& shared) {
  PeerSync<Device> sync;
  DispatchRecord record;
  if (const uint32_t peer = peer_of_thread(phase.group); has_peer(phase.group)) {
    record = dispatch_record_for<Device>(phase, peer);
    sync = await(phase.group, sync_for_send<Device>(phase, peer, record));
    shared.messages[peer] = routed_message(sync, record);
  }
  tell_workers(phase.group);
  await_previous_kernel();
  record_and_signal(phase.group, sync, [&] {
    write_repeat_header(phase, sync, record);
    record_send(phase, sync, record);
  });
}

__device__ __forceinline__ void run(const Dispatch& phase) {
  __shared__ Shared shared;
  is_worker(phase.group) ? work(phase, shared) : link(phase, shared);
}

}  // namespace tensorferry::detail::moe::send_repeat

TENSORFERRY_KERNEL(tensorferry_send_repeat, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::send_repeat::run(phase);
}
