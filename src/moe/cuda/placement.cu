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

// For whole warps. Each finds them for itself, which saves a barrier.
__device__ __forceinline__ uint64_t live_ranks(const Group& group) {
  static_assert(kMaxRanks == 2 * kWarp);
  const bool low = is_live<Device>(group, lane_index());
  const bool high = is_live<Device>(group, kWarp + lane_index());
  const uint64_t upper = __ballot_sync(kAllLanes, high);
  return upper << kWarp | __ballot_sync(kAllLanes, low);
}

__device__ __forceinline__ void run(SlotLookup lookup) {
  __shared__ std::array<uint32_t, kMostCopiedWords> table;
  allow_next_kernel();
  const uint64_t live = live_ranks(lookup.group);
  if (lookup.table_words <= table.size()) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < lookup.table_words; i += blockDim.x) table[i] = Device::load(lookup.table + i);
    lookup.table = table.data();
    barrier_sync<kAmongWorkers>(blockDim.x);
  }
  await_previous_kernel();
  const auto count = [](uint64_t* word) { atomicAdd(reinterpret_cast<unsigned long long*>(word), 1ULL); };
  for_each_in_grid(lookup.choices, [&](uint32_t choice) { look_up<Device>(lookup, live, choice, count); });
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
