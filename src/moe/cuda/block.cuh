#pragma once

#include <type_traits>

#include "moe/cuda/common_case.h"
#include "moe/cuda/launch.h"
#include "moe/cuda/ptx.cuh"
#include "moe/protocol/phases.h"

// How the blocks of a phase divide their work, and why the kernels of two phases may overlap.
//
// The last warp of a block is its link warp, with a link thread for each rank, which runs the PeerSync with that rank.
// (In a large group a wait kernel does that. See wait_kernel.cuh.) The other warps are its workers, which move rows. No
// block waits for one that has yet to start, so a grid need not be resident.
//
// From sm_90 on, kernels use programmatic dependent launch: kernel N + 1 starts once every block of kernel N has called
// allow_next_kernel(). It waits for its peers while N still moves rows, and it blocks in await_previous_kernel() until
// N has ended and N's writes are visible. What it does before that call is safe for these reasons:
//
// 1. Only N can still be running. Each block of N calls await_previous_kernel() before allow_next_kernel(), so
//    N - 1 and all earlier kernels have ended. A reclaim that changes nothing which is read early does not count as
//    a kernel here. See reclaim.cu.
// 2. N has recorded its operation. The block that finishes its wait last updates the LinkStates and the
//    RoutingHeader, and fences, before it calls allow_next_kernel(). See record_and_signal(). A command makes no
//    such call, and fences before it ends. So does a kernel that follows a wait kernel.
// 3. N + 1 reads early only what N no longer writes:
//    - LinkStates and the RoutingHeader, by 2.
//    - A peer's message, after it has acquired the flag. This rank's own message may be N's work, so receive_dispatch
//      reads it early only if it has seen that flag too.
//    - In receive_combine, the return slots and the source rows. The dispatch wrote them, and send_combine ran after
//      that, so the dispatch has ended, by 1. A whole call reads only the return slots early, which a dispatch has
//      written before it records its receive phase. A rank-major one may not have, so in that layout neither is read.
//    The caller's arrays may be the output of N, so they are only prefetched into L2, which is coherent. A prefetch
//    may follow numbers that N still writes, if it checks their bounds.
// 4. An SM's L1 cache may still hold lines from before those writes. So the early reads of 3 use Device::load or
//    load_uncached, which bypass it, or else follow an acquire.
// 5. N + 1 writes early only shared memory, heartbeats, fault reports, the words for outcomes and the count of taken
//    shares, which N has reset by 2.
//    Messages, signals, outputs, the routing and the arrival counters are all written after the call.
// 6. N + 1 cannot keep N from signalling by spinning on its SMs, because every block of N has already started.
//
// The `moe_early_start` setting turns this off.
#define TENSORFERRY_KERNEL(name, Arguments) TENSORFERRY_KERNEL_WITH(kBlockThreads, name, Arguments)
#define TENSORFERRY_KERNEL_WITH(threads, name, Arguments)                            \
  extern "C" __global__ void __launch_bounds__(tensorferry::detail::moe::threads, 1) \
      name(const __grid_constant__ Arguments phase)

// Defines tensorferry_`name`, which calls name::run(), and the same for the common case. See common_case.h.
#define TENSORFERRY_KERNELS(name, Arguments)                                              \
  TENSORFERRY_KERNEL(tensorferry_##name, tensorferry::detail::moe::Arguments) {           \
    tensorferry::detail::moe::name::run(phase);                                           \
  }                                                                                       \
  TENSORFERRY_KERNEL(tensorferry_common_##name, tensorferry::detail::moe::Arguments) {    \
    tensorferry::detail::moe::name::run(tensorferry::detail::moe::as_common_case(phase)); \
  }

namespace tensorferry::detail::moe {

inline constexpr uint32_t kWarpBits = 5;
inline constexpr uint32_t kWarp = 1U << kWarpBits;
inline constexpr uint32_t kAllLanes = ~0U;

__device__ __forceinline__ uint32_t lane_index() { return threadIdx.x % kWarp; }

__device__ __forceinline__ uint32_t worker_count() { return blockDim.x - kWarp; }
__device__ __forceinline__ bool is_worker() { return threadIdx.x < worker_count(); }

// The block's barriers. Those between the two kinds of thread let one kind arrive without waiting.
inline constexpr uint32_t kAmongWorkers = 0;
inline constexpr uint32_t kPeersSynced = 1;  // The link threads have told the workers where the messages are.
inline constexpr uint32_t kRowsMoved = 2;    // The workers have finished with the messages.
inline constexpr uint32_t kRowsPlaced = 3;   // The workers of receive_dispatch know whether the output has room.
inline constexpr uint32_t kAmongAll = 4;
inline constexpr uint32_t kShareTaken = 5;    // In a whole call, the workers have a share to send, or know of none.
inline constexpr uint32_t kShareSent = 6;     // They have finished with it.
inline constexpr uint32_t kSendsPlanned = 7;  // As kPeersSynced, for the send phase of a whole rank-major call.

__device__ __forceinline__ void sync_workers() { barrier_sync<kAmongWorkers>(worker_count()); }

// One of the equal parts of a phase's work.
struct Share {
  uint32_t index;
  uint32_t count;

  __device__ bool is_last() const { return index + 1 == count; }
};

__device__ __forceinline__ Share share_of_block() { return {blockIdx.x, gridDim.x}; }

// Visits a share of the indices, with all workers.
template <class Visit>
__device__ __forceinline__ void for_each_in(Share share, uint32_t count, Visit visit) {
  const uint32_t workers = worker_count();
#pragma unroll 1
  for (uint32_t index = share.index * workers + threadIdx.x; index < count; index += share.count * workers) {
    visit(index);
  }
}

struct Span {
  uint32_t begin;
  uint32_t end;
};

// Gives a share its items. Make it early, so that its division is done by the time their count is known.
class Partitioner {
 public:
  __device__ explicit Partitioner(Share share = share_of_block()) : share_(share), step_(~0U / share.count + 1) {}

  __device__ Span share_of(uint32_t items) const {
    return {__umulhi(items, share_.index * step_),
            share_.is_last() ? items : __umulhi(items, (share_.index + 1) * step_)};
  }

 private:
  Share share_;
  uint32_t step_;
};

// Exact for numbers up to some thousands, and much quicker than an integer division.
__device__ __forceinline__ uint32_t divide_small(uint32_t value, uint32_t divisor) {
  return static_cast<uint32_t>(__fdividef(static_cast<float>(value) + 0.5F, static_cast<float>(divisor)));
}

// Maps threads to the rows of a chunk: each row has 1 << bits neighbouring threads, one for each choice k.
struct Chunk {
  uint32_t bits;

  __device__ uint32_t most_rows() const { return lesser(kChunkChoices >> bits, kChunkRows); }
  __device__ uint32_t row() const { return threadIdx.x >> bits; }
  __device__ uint32_t k() const { return threadIdx.x & ((1U << bits) - 1); }

  // "For whole warps" means that all 32 lanes must make the call together.
  // For whole warps. Gives a bit for each k of the row, and perhaps higher bits for later rows.
  __device__ uint32_t vote(bool yes) const { return __ballot_sync(kAllLanes, yes) >> (lane_index() - k()); }
};

__device__ __forceinline__ uint32_t bit_width(uint32_t value) { return kWarp - __clz(value); }
__device__ __forceinline__ uint32_t bits_below(uint32_t index) { return (1U << index) - 1; }

// For whole warps.
template <class Value>
__device__ __forceinline__ Value value_of_lane(Value value, uint32_t lane) {
  using Bits = std::conditional_t<sizeof(Value) == sizeof(uint64_t), uint64_t, uint32_t>;
  return with_bits_of<Value>(__shfl_sync(kAllLanes, with_bits_of<Bits>(value), lane));
}

// For whole warps. The sum over this lane and the lower ones, in groups of 1 << bits lanes.
__device__ __forceinline__ uint32_t inclusive_sum(uint32_t value, uint32_t bits = kWarpBits) {
  for (uint32_t distance = 1; distance >> bits == 0; distance *= 2) {
    const uint32_t lower = __shfl_up_sync(kAllLanes, value, distance);
    if ((lane_index() & bits_below(bits)) >= distance) value += lower;
  }
  return value;
}

// For one whole warp. Replaces each of `count` values by the sum of those before it, and writes their total behind.
__device__ __forceinline__ void exclusive_sum(uint32_t* values, uint32_t count) {
  uint32_t carried = 0;
  for (uint32_t first = 0; first <= count; first += kWarp) {
    const uint32_t index = first + lane_index();
    const uint32_t own = index < count ? values[index] : 0;
    const uint32_t sum = carried + inclusive_sum(own);
    if (index <= count) values[index] = sum - own;
    carried = __shfl_sync(kAllLanes, sum, kWarp - 1);
  }
}

// The rank whose rows hold `item`.
__device__ __forceinline__ uint32_t rank_holding(const PeerRows* peers, uint32_t ranks, uint32_t item) {
  uint32_t rank = 0;
#pragma unroll 1
  for (uint32_t step = 1U << bit_width(ranks - 1) >> 1; step > 0; step /= 2) {
    if (rank + step < ranks && peers[rank + step].first <= item) rank += step;
  }
  return rank;
}

}  // namespace tensorferry::detail::moe
