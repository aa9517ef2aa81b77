#pragma once

// Takes the place of the kernels' own ptx.cuh, and of CUDA's built-in names.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "moe/cpu/host.h"
#include "moe/protocol/arithmetic.h"
#include "simt.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define threadIdx fake_cuda::position().thread
#define blockIdx fake_cuda::position().block
#define blockDim fake_cuda::position().block_size
#define gridDim fake_cuda::position().grid_size

namespace tensorferry::detail::moe {

struct Device : Host {
  static uint32_t compare_and_swap(uint32_t* word, uint32_t expected, uint32_t value) {
    fake_cuda::count_swap();
    return Host::compare_and_swap(word, expected, value);
  }
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(8) uint2 {
  uint32_t x, y;
};

template <uint32_t kBarrier>
void barrier_sync(uint32_t threads) {
  fake_cuda::come_to(kBarrier, threads, true);
}

template <uint32_t kBarrier>
void barrier_arrive(uint32_t threads) {
  fake_cuda::come_to(kBarrier, threads, false);
}

inline void __syncwarp() { fake_cuda::share_in_warp(0); }

inline uint32_t __ballot_sync(uint32_t /*lanes*/, bool yes) {
  uint32_t votes = 0;
  for (const uint64_t vote : fake_cuda::share_in_warp(yes ? 1 : 0)) votes = votes >> 1 | vote << 31;
  return votes;
}

inline uint32_t __reduce_add_sync(uint32_t /*lanes*/, uint32_t value) {
  const auto& values = fake_cuda::share_in_warp(value);
  return std::reduce(values.begin(), values.end());
}

inline uint32_t __reduce_max_sync(uint32_t /*lanes*/, uint32_t value) {
  return std::ranges::max(fake_cuda::share_in_warp(value));
}

template <class Value>
Value __shfl_sync(uint32_t /*lanes*/, Value value, uint32_t lane, uint32_t width = 32) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  return with_bits_of<Value>(fake_cuda::share_in_warp(bits)[threadIdx.x % 32 / width * width + lane % width]);
}

template <class Value>
Value __shfl_up_sync(uint32_t lanes, Value value, uint32_t distance) {
  return __shfl_sync(lanes, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}

template <class Value>
Value __shfl_xor_sync(uint32_t lanes, Value value, uint32_t flipped) {
  return __shfl_sync(lanes, value, threadIdx.x ^ flipped);
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline uint32_t atomicAdd(uint32_t* word, uint32_t value) { return std::exchange(*word, *word + value); }

inline void back_off() { fake_cuda::let_others_run(); }
inline void spin() { back_off(); }
inline void flush_writes() {}
inline void await_previous_kernel() {}
inline void allow_next_kernel() { fake_cuda::allow_early_start(); }
inline void prefetch(const void* /*address*/) {}

inline uint32_t count_arrival(uint32_t* counter, uint32_t last) {
  return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

inline uint32_t count_ordered_arrival(uint32_t* counter, uint32_t last) { return count_arrival(counter, last); }

// A GPU faults on a vector that is not aligned.
template <class Vector>
Vector& vector_at(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Vector) != 0) std::abort();
  return *static_cast<Vector*>(const_cast<void*>(address));
}

inline void prefetch_row(const void* row, uint32_t bytes) {
  if (reinterpret_cast<uintptr_t>(row) % sizeof(uint4) != 0 || bytes % sizeof(uint4) != 0) std::abort();
  fake_cuda::count_row_prefetch();
}

inline uint4 load_vector(const void* address) {
  fake_cuda::count_vector_load();
  return vector_at<uint4>(address);
}

inline uint4 load_shared_vector(const void* address) { return load_vector(address); }
inline void store_vector(void* address, uint4 value) { vector_at<uint4>(address) = value; }
inline void stream_vector(void* address, uint4 value) { store_vector(address, value); }
inline uint2 load_half_vector(const void* address) { return vector_at<uint2>(address); }
inline void store_half_vector(void* address, uint2 value) { vector_at<uint2>(address) = value; }

inline std::array<float, 2> from_fp16_pair(uint32_t pair) { return {from_fp16(pair), from_fp16(pair >> 16)}; }
inline uint32_t to_fp16_pair(float low, float high) { return to_fp16(low) | to_fp16(high) << 16; }
inline uint32_t to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

}  // namespace tensorferry::detail::moe
