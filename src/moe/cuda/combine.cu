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
  receive_combine::Shared receive;
  uint32_t taken;
};

// The peers' tokens set the number of returns, so only the device knows it.
__device__ __forceinline__ uint32_t count_shares(const Combine& phase, const Returns& returns) {
  const uint32_t total = returns.rank_firsts[phase.group.ranks];
  if (total <= kMostRowsOfOneShare) return 1;
  return lesser(returns.any_travel(phase.group) ? total : divide_up(total, kMostIndicesOfOneShare), gridDim.x);
}

__device__ __forceinline__ void work(const WholeCall<Combine>& call, Shared& shared) {
  const Combine& phase = call.send;
  const Returns& returns = shared.send.returns;
  take_share(phase.group, shared.taken);
  const uint32_t total = shared.send.returns.await_counts(phase.group);
  send_shares(phase.group, shared.taken, count_shares(phase, returns), [&](Share share, bool /*is_first*/) {
    send_combine::send_share(phase, shared.send, share, total);
    carry_weights(phase, returns, share);
    keep_weights(phase, share);
  });
  if (phase.geometry.layout == Layout::RankMajor) await_previous_kernel();  // For the return slots. See block.cuh.
  receive_combine::work(call.receive, shared.receive);
}

__device__ __forceinline__ void link(const WholeCall<Combine>& call, Shared& shared) {
  const Combine& phase = call.send;
  const CombineLink sent(phase, shared.send.returns, true);
  PeerSync<Device> receive_sync = sent.sync.for_own_receive(phase.group);
  complete_send_phase(phase.group, shared.taken, count_shares(phase, shared.send.returns), sent.sync,
                      [&] { sent.write_header(phase); });
  receive_combine::await_replies(call.receive, shared.receive, receive_sync, sent.dispatch);
  receive_combine::finish(call.receive, shared.receive, receive_sync, [&] {
    record_send(phase, sent.sync, sent.dispatch);
    reset_shares(phase.group);
  });
}

__device__ __forceinline__ void run(const WholeCall<Combine>& call) {
  __shared__ Shared shared;
  is_worker(call.send.group) ? work(call, shared) : link(call, shared);
}

}  // namespace tensorferry::detail::moe::whole_combine

TENSORFERRY_KERNEL(tensorferry_send_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::send_combine::run(phase);
}

TENSORFERRY_KERNEL(tensorferry_receive_combine, tensorferry::detail::moe::Combine) {
  tensorferry::detail::moe::receive_combine::run(phase);
}

TENSORFERRY_KERNEL(tensorferry_whole_combine, tensorferry::detail::moe::WholeCall<tensorferry::detail::moe::Combine>) {
  tensorferry::detail::moe::whole_combine::run(phase);
}
