// The kernels of a dispatch: one for each phase, and one for both.
#include "moe/cuda/receive_dispatch.cuh"
#include "moe/cuda/send_dispatch.cuh"
#include "moe/cuda/whole_call.cuh"

namespace tensorferry::detail::moe::whole_dispatch {

// One block writes this many tokens sooner than several can agree that they have.
inline constexpr uint32_t kMostTokensOfOneShare = 2;

struct Shared {
  union {
    send_dispatch::Shared send;
    receive_dispatch::Shared receive;
  };
  BlockPeers peers;  // For each phase in turn.
  uint32_t taken;
};

__device__ __forceinline__ uint32_t count_shares(const Dispatch& phase) {
  return phase.tokens <= kMostTokensOfOneShare ? 1 : lesser(phase.tokens, gridDim.x);
}

__device__ __forceinline__ void work(const WholeCall<Dispatch>& call, Shared& shared) {
  const Dispatch& phase = call.send;
  const uint32_t shares = count_shares(phase);
  const auto send = [&](Share share, bool is_first) {
    send_dispatch::send_share(phase, shared.send, shared.peers.data(), share, is_first);
  };
  take_share(phase.group, shared.taken);
  if (shared.taken >= shares) barrier_sync<kPeersSynced>(blockDim.x);  // A first share would.
  send_shares(phase.group, shared.taken, shares, send);
  receive_dispatch::work(call.receive, shared.receive, shared.peers.data());
}

__device__ __forceinline__ void link(const WholeCall<Dispatch>& call, Shared& shared) {
  const Dispatch& phase = call.send;
  const PeerStep<Device> sent = await_credits<DispatchSend>(phase, shared.peers, true);
  const PeerStep<Device> step = step_after(phase.group, sent);
  complete_send_phase(phase.group, shared.taken, count_shares(phase), sent.sync);
  receive_dispatch::link<true>(call.receive, shared.receive, shared.peers, step, [&] {
    record_send(phase, sent.sync);
    reset_shares(phase.group);
  });
}

__device__ __forceinline__ void run(const WholeCall<Dispatch>& call) {
  __shared__ Shared shared;
  is_worker() ? work(call, shared) : link(call, shared);
}

}  // namespace tensorferry::detail::moe::whole_dispatch

TENSORFERRY_KERNELS(send_dispatch, Dispatch)
TENSORFERRY_KERNELS(receive_dispatch, Dispatch)
TENSORFERRY_KERNELS(whole_dispatch, WholeCall<tensorferry::detail::moe::Dispatch>)
