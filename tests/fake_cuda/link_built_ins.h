// The built-in names of CUDA that the device link's headers use, beside those of the MoE kernels.
#pragma once

#include <atomic>

#include "moe/cuda/ptx.cuh"

// NOLINTBEGIN(bugprone-reserved-identifier, google-runtime-int, readability-identifier-naming)
using tensorferry::detail::moe::__ballot_sync;
using tensorferry::detail::moe::__syncwarp;

inline void __syncthreads() { fake_cuda::come_to(0, blockDim.x, true); }

inline int __syncthreads_or(int holds) {
  __shared__ int any = 0;
  any |= holds;
  __syncthreads();
  const int result = any;
  __syncthreads();
  any = 0;
  __syncthreads();
  return result;
}

inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __nanosleep(unsigned /*nanoseconds*/) { fake_cuda::let_others_run(); }

inline unsigned long long atomicAdd_system(unsigned long long* word, unsigned long long value) {
  return std::atomic_ref(*word).fetch_add(value);
}
inline unsigned long long atomicAdd(unsigned long long* word, unsigned long long value) {
  return atomicAdd_system(word, value);
}
// NOLINTEND(bugprone-reserved-identifier, google-runtime-int, readability-identifier-naming)
