// A whole combine in the rank-major layout. See rank_major_call.cuh.
#include "moe/cuda/rank_major_call.cuh"
#include "moe/cuda/receive_combine.cuh"
#include "moe/cuda/segments.cuh"

namespace tensorferry::detail::moe::rank_major::combine {

struct Shared {
  Outgoing outgoing;
  std::array<MessageHeader, kWarp> headers;
  std::array<uint32_t, kWarp> rows_to_write;
  BlockPeers peers;
  Reduction reduction;
};

__device__ __forceinline__ void write_message(const Combine& phase, const Shared& shared, uint32_t peer,
                                              std::byte* message, Share part) {
  if (message == nullptr) return;
  if (threadIdx.x == 0 && part.index == 0) message_header(message) = shared.headers[peer];
  const Geometry& geometry = phase.geometry;
  const uint32_t segments = CopySegment::count(geometry);
#pragma unroll 1
  for (uint32_t unit = threadIdx.x / kWarp * part.count + part.index; unit < shared.rows_to_write[peer] * segments;
       unit += worker_count() / kWarp * part.count) {
    const uint32_t row = unit / segments;
    const Target target = target_in_message(geometry, message + geometry.offset_of(row));
    CopySegment::move(phase, phase.source_of(peer * geometry.max_tokens + row), {&target, 1}, unit - row * segments);
  }
}

__device__ __forceinline__ void work(const Combine& phase, Shared& shared) {
  shared.outgoing.take_share(phase.group);
  barrier_sync<kSendsPlanned>(blockDim.x);
  await_previous_kernel();
  send_messages(phase.group, shared.outgoing, [&](uint32_t peer, std::byte* message, Share part) {
    write_message(phase, shared, peer, message, part);
  });
  barrier_arrive<kShareSent>(blockDim.x);
  receive_combine::work(phase, shared.reduction, shared.peers.data());
}

__device__ __forceinline__ void link(const Combine& phase, Shared& shared) {
  const Group& group = phase.group;
  PeerStep<Device> sent = begin_step<CombineSend>(phase);
  sent.sync = await(group, sent.sync.recorded_later());
  shared.headers[lane_index()] = combine_header(phase, sent);
  const uint32_t rows = shared.rows_to_write[lane_index()] = rows_to_write(phase, sent);
  shared.outgoing.plan(group, sent.sync, rows);
  barrier_arrive<kSendsPlanned>(blockDim.x);

  PeerStep<Device> step = step_after(group, sent);
  receive_combine::await_replies(phase, shared.peers, step);
  barrier_sync<kShareSent>(blockDim.x);
  receive_combine::finish(phase, shared.peers, step, [&] {
    record_follow_up(phase, sent);
    reset_taken_shares(group);
  });
}

__device__ __forceinline__ void run(const Combine& argument) {
  __shared__ Shared shared;
  Combine phase = as_rank_major(argument);
  phase.weights = phase.out_carried_weights = nullptr;
  is_worker() ? work(phase, shared) : link(phase, shared);
}

}  // namespace tensorferry::detail::moe::rank_major::combine

TENSORFERRY_KERNEL(tensorferry_rank_major_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::rank_major::combine::run(phase);
}
