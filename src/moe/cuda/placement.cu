// The kernels of the placement table. The numbers here are those of the rules in block.cuh.
//
// A lookup writes the slots, the load and fault reports, none of which the next kernel reads early: by 3, a dispatch
// only prefetches its ids until await_previous_kernel() has returned, and by then the lookup has ended. So, like a
// reclaim that need not wait, it lets the next kernel start at once, as if that followed the previous one directly.
// Every thread awaits the previous kernel, so the end of a lookup implies the end of that one too. The lookup itself
// reads early only the LinkStates and the table, past the L1 cache, which 2 to 4 allow.
//
// The other two kernels do nothing before the previous one has ended, and never let the next one start. The one that
// writes the table fences before it ends, as a command does.
#include "moe/protocol/placement.h"

#include "moe/cuda/block.cuh"

namespace tensorferry::detail::moe::placement {

// A table up to this size is copied to shared memory while the previous kernel runs, so that a lookup waits for its id
// alone. That covers 1024 experts with as many slots.
inline constexpr uint32_t kMostCopiedWords = 2048;

template <class Visit>
__device__ __forceinline__ void for_each_in_grid(uint32_t count, Visit visit) {
#pragma unroll 1
  for (uint32_t index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
    visit(index);
  }
}

__device__ __forceinline__ void run(SlotLookup lookup) {
  static_assert(kMaxRanks == kSmallBlockThreads && RankSet::kWordBits == kWarp);
  __shared__ std::array<uint32_t, kMostCopiedWords> table;
  __shared__ RankSet live;
  allow_next_kernel();
  const uint32_t live_of_warp = __ballot_sync(kAllLanes, is_live<Device>(lookup.group, threadIdx.x));
  if (lane_index() == 0) live.words[threadIdx.x / kWarp] = live_of_warp;
  if (lookup.table_words <= table.size()) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < lookup.table_words; i += blockDim.x) table[i] = Device::load(lookup.table + i);
    lookup.table = table.data();
  }
  barrier_sync<kAmongAll>(blockDim.x);
  await_previous_kernel();
  for_each_in_grid(lookup.choices, [&](uint32_t choice) { look_up<Device>(lookup, live, choice); });
}

__device__ __forceinline__ void run(const TableWrite& write) {
  await_previous_kernel();
  for_each_in_grid(write.count, [&](uint32_t index) { write.destination[index] = write.words[index]; });
  flush_writes();
}

__device__ __forceinline__ void run(const LoadRead& read) {
  await_previous_kernel();
  for_each_in_grid(read.count, [&](uint32_t index) { copy_load(read, index); });
}

}  // namespace tensorferry::detail::moe::placement

TENSORFERRY_KERNEL(tensorferry_find_slots, tensorferry::detail::moe::SlotLookup) {
  tensorferry::detail::moe::placement::run(phase);
}

TENSORFERRY_KERNEL(tensorferry_write_table, tensorferry::detail::moe::TableWrite) {
  tensorferry::detail::moe::placement::run(phase);
}

TENSORFERRY_KERNEL(tensorferry_read_load, tensorferry::detail::moe::LoadRead) {
  tensorferry::detail::moe::placement::run(phase);
}
