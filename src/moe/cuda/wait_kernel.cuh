#pragma once

#include "moe/cuda/staging.cuh"

// A phase may have a wait kernel ahead of it: one block with a thread for each rank, which does the waiting for all the
// phase's blocks. That is how a group can have more ranks than a link warp has lanes, without work for each rank in
// every block. It also keeps those blocks from polling over PCIe, and from storing heartbeats there.
//
//   The wait kernel     polls each peer, and leaves the PeerRows and the PeerSteps in device memory
//   The phase's kernel  moves the rows by those PeerRows. The block that ends last records the phase and signals.
//
// The messages, flags and credits are the same either way, so each rank chooses for itself.
//
// The wait kernel does nothing before the previous kernel has ended, and the phase's kernel reads its results only
// after it has ended too. That kernel never lets the next one start early, and fences before it ends. So the rules in
// block.cuh hold. Its blocks count themselves with acquire-release semantics after their last access to a message, so
// the last one's system-scope fence puts a flag or a credit behind the accesses of all.
namespace tensorferry::detail::moe {

// For all threads of a wait kernel, which must outnumber the ranks.
template <class Waits, class Kind>
__device__ __forceinline__ void wait_for_all(const Kind& phase) {
  __shared__ std::array<uint32_t, kMaxRanks + 1> firsts;
  const Group& group = phase.group;
  WaitResults<Device>& results = WaitResults<Device>::of(group);
  const uint32_t peer = threadIdx.x;
  await_previous_kernel();
  PeerStep<Device> step = peer < group.ranks ? Waits::template begin<Device>(phase, peer) : PeerStep<Device>{};
  if (!Waits::kSends && phase.stages) {
    await_and_stage_incoming(phase, step.sync);
  } else {
    step.sync = await_together(group, step.sync);
  }
  // Only now, so that the phase's blocks take no SMs from other streams while a slow link is waited for. One
  // thread's call counts for the whole block.
  barrier_sync<kAmongAll>(blockDim.x);
  allow_next_kernel();
  if (Waits::kSends) stage_outgoing(phase, step);
  PeerRows rows{};
  if (peer < group.ranks) {
    if (peer == group.rank) step.sync.read_header();
    rows = Waits::describe(phase, step);
    results.steps[peer] = step;
    firsts[peer] = rows.first;
  }
  if constexpr (Waits::kCountsRows) {
    barrier_sync<kAmongAll>(blockDim.x);
    if (peer < kWarp) exclusive_sum(firsts.data(), group.ranks);
    barrier_sync<kAmongAll>(blockDim.x);
    if (peer <= group.ranks) rows.first = firsts[peer];
  }
  if (peer <= group.ranks) results.peers[peer] = rows;
}

// Runs the kernel of one phase, with or without a wait kernel.
//
//   work(peers)           is for the workers
//   link(peers)           is for the link warp, if there is no wait kernel
//   finish(step, peers)   is in its place, for one thread for each rank, when all blocks have moved their rows
template <class Work, class Link, class Finish>
__device__ __forceinline__ void run_phase(const Phase& phase, Work work, Link link, Finish finish) {
  __shared__ BlockPeers block_peers;
  __shared__ bool is_last;
  const WaitResults<Device>& results = WaitResults<Device>::of(phase.group);
  if (is_worker()) {
    work(phase.has_wait_kernel ? results.peers.data() : block_peers.data());
  } else if (!phase.has_wait_kernel) {
    link(block_peers);
  } else {
    await_previous_kernel();
    tell_workers();
    barrier_sync<kRowsMoved>(blockDim.x);
    const bool comes_last = arrives_last(&phase.group.control->have_moved, count_ordered_arrival);
    if (lane_index() == 0) is_last = comes_last;
  }
  if (!phase.has_wait_kernel) return;
  barrier_sync<kAmongAll>(blockDim.x);
  if (!is_last || threadIdx.x >= phase.group.ranks) return;
  finish(results.steps[threadIdx.x], results.peers.data());
  flush_writes();
}

// The same for a send phase. `record(step)` runs for each rank, after all waits and before the flag.
template <class Waits, class Kind, class Work, class Record>
__device__ __forceinline__ void run_send_phase(const Kind& phase, Work work, Record record) {
  const auto link = [&](BlockPeers& peers) {
    const PeerStep<Device> step = await_credits<Waits>(phase, peers);
    record_and_allow_next(phase.group, [&] { record(step); });
    if (is_last_to_send(phase.group, step.sync)) step.sync.signal();
  };
  run_phase(phase, work, link, [&](const PeerStep<Device>& step, const PeerRows* /*peers*/) {
    record(step);
    if (step.staged_for == nullptr) step.sync.signal();
  });
}

}  // namespace tensorferry::detail::moe
