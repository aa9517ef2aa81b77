// The kernels of a combine: one for each phase, and one for both.
#include "moe/cuda/receive_combine.cuh"
#include "moe/cuda/send_combine.cuh"
#include "moe/cuda/whole_call.cuh"

namespace tensorferry::detail::moe::whole_combine {

// One block writes this many rows, or the indices of exposed ones, sooner than several can agree that they have.
inline constexpr uint32_t kMostRowsOfOneShare = 8;
inline constexpr uint32_t kMostIndicesOfOneShare = 1024;

struct Shared {
  send_combine::Shared send;
  Reduction reduction;
  BlockPeers receivers;
  BlockPeers senders;
  uint32_t taken;
};

// The peers' tokens set the number of returns, so only the device knows it.
__device__ __forceinline__ uint32_t count_shares(const Combine& phase, const PeerRows* peers) {
  const uint32_t total = peers[phase.group.ranks].first;
  if (total <= kMostRowsOfOneShare) return 1;
  return lesser(any_may_travel(phase.group, peers) ? total : divide_up(total, kMostIndicesOfOneShare), gridDim.x);
}

__device__ __forceinline__ void work(const WholeCall<Combine>& call, Shared& shared) {
  const Combine& phase = call.send;
  const PeerRows* peers = shared.receivers.data();
  take_share(phase.group, shared.taken);
  const uint32_t total = await_returns(phase.group, peers);
  send_shares(phase.group, shared.taken, count_shares(phase, peers), [&](Share share, bool /*is_first*/) {
    send_combine::send_share(phase, shared.send, peers, share, total);
    carry_weights(phase, peers, share);
    keep_weights(phase, share);
  });
  if (phase.geometry.layout == Layout::RankMajor) await_previous_kernel();  // For the return slots. See block.cuh.
  receive_combine::work(call.receive, shared.reduction, shared.senders.data());
}

__device__ __forceinline__ void link(const WholeCall<Combine>& call, Shared& shared) {
  const Combine& phase = call.send;
  const PeerStep<Device> sent = await_credits<CombineSend>(phase, shared.receivers, true);
  PeerStep<Device> step = step_after(phase.group, sent);
  complete_send_phase(phase.group, shared.taken, count_shares(phase, shared.receivers.data()), sent.sync,
                      [&] { write_combine_header(phase, sent); });
  receive_combine::await_replies(call.receive, shared.senders, step);
  receive_combine::finish(call.receive, shared.senders, step, [&] {
    record_follow_up(phase, sent);
    reset_shares(phase.group);
  });
}

__device__ __forceinline__ void run(const WholeCall<Combine>& call) {
  __shared__ Shared shared;
  is_worker() ? work(call, shared) : link(call, shared);
}

}  // namespace tensorferry::detail::moe::whole_combine

TENSORFERRY_KERNELS(send_combine, Combine)
TENSORFERRY_KERNELS(receive_combine, Combine)
TENSORFERRY_KERNELS(whole_combine, WholeCall<tensorferry::detail::moe::Combine>)
