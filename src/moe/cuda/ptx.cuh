#pragma once

#include <array>
#include <cstdint>

#include "moe/protocol/arithmetic.h"

// Every instruction that is not plain C++.
namespace tensorferry::detail::moe {

// Peers are on other GPUs, so all that they see or write has system scope.
struct Device {
  // The checks for a lost peer take several loads in a row, during which a signal would go unnoticed.
  static constexpr uint32_t kReadsPerPoll = 64;

  __device__ static uint32_t load(const uint32_t* word) {
    uint32_t value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }
  __device__ static uint64_t load(const uint64_t* word) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }
  __device__ static uint32_t load_acquire(const uint32_t* word) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }
  __device__ static uint64_t load_acquire(const uint64_t* word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }
  __device__ static void store(uint32_t* word, uint32_t value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
  }
  __device__ static void store(uint64_t* word, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
  }
  __device__ static void store_release(uint64_t* word, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
  }
  __device__ static void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
  // On an H100 it takes some tens of cycles, and the other two take 1400 or more.
  __device__ static void acquire_fence() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.acquire.sys;" ::: "memory");
#else
    fence();
#endif
  }
  __device__ static void full_fence() { asm volatile("fence.sc.sys;" ::: "memory"); }
  __device__ static void publish(uint64_t* word, uint64_t value) { store(word, value); }
  template <class Value>
  __device__ static Value load_uncached(const Value& value) {
    std::array<uint64_t, sizeof(Value) / sizeof(uint64_t)> words;
    static_assert(sizeof words == sizeof value && alignof(Value) >= sizeof(uint64_t));
#pragma unroll
    for (uint32_t i = 0; i < words.size(); ++i) words[i] = load(reinterpret_cast<const uint64_t*>(&value) + i);
    return with_bits_of<Value>(words);
  }
  __device__ static uint32_t compare_and_swap(uint32_t* word, uint32_t expected, uint32_t value) {
    return atomicCAS(word, expected, value);
  }
  __device__ static void add(uint64_t* word, uint64_t value) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
  }
  __device__ static uint64_t now_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }
};

__device__ __forceinline__ void back_off() { __nanosleep(20); }
// In its place, for a wait of microseconds.
__device__ __forceinline__ void spin() {}

// Makes this thread's writes visible to the whole GPU.
__device__ __forceinline__ void flush_writes() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Each of these barriers opens when `threads` have come to it.
template <uint32_t kBarrier>
__device__ __forceinline__ void barrier_sync(uint32_t threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

template <uint32_t kBarrier>
__device__ __forceinline__ void barrier_arrive(uint32_t threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

// Counts from 0 to `last` and back to 0.
__device__ __forceinline__ uint32_t count_arrival(uint32_t* counter, uint32_t last) { return atomicInc(counter, last); }

// The same, and the block that gets `last` sees all that the others wrote before.
__device__ __forceinline__ uint32_t count_ordered_arrival(uint32_t* counter, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// From sm_90 on, a kernel is launched while the one before it still runs, and waits here. See block.cuh.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for a whole row, in one instruction. Earlier GPUs have none, and do without.
__device__ __forceinline__ void prefetch_row([[maybe_unused]] const void* row, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes));
#endif
}

// For rows, which are read once: a streaming load, whose cache lines are the first to be evicted.
__device__ __forceinline__ uint4 load_vector(const void* address) { return __ldcs(static_cast<const uint4*>(address)); }

// For rows that others will read too, which stay in L2 as long as any.
__device__ __forceinline__ uint4 load_shared_vector(const void* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

__device__ __forceinline__ void store_vector(void* address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w));
}

// Its cache lines are the first to be evicted.
__device__ __forceinline__ void stream_vector(void* address, uint4 value) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w));
}

__device__ __forceinline__ uint2 load_half_vector(const void* address) {
  return __ldcs(static_cast<const uint2*>(address));
}

__device__ __forceinline__ void store_half_vector(void* address, uint2 value) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(value.x), "r"(value.y));
}

__device__ __forceinline__ std::array<float, 2> from_fp16_pair(uint32_t pair) {
  float low;
  float high;
  asm("cvt.f32.f16 %0, %1;" : "=f"(low) : "h"(static_cast<uint16_t>(pair)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(high) : "h"(static_cast<uint16_t>(pair >> 16)));
  return {low, high};
}

__device__ __forceinline__ uint32_t to_fp16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t to_bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
#define TENSORFERRY_HAS_FP8
__device__ __forceinline__ uint32_t to_fp8_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Takes the low 16 bits. FP16 holds every E4M3 value.
__device__ __forceinline__ std::array<float, 2> from_fp8_pair(uint32_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
  return from_fp16_pair(halves);
}
#endif

}  // namespace tensorferry::detail::moe
