// Copies a list of scattered pieces in one launch. A block takes one SM and an equal share of the list.
#include "platform/copy_entry.h"

namespace {

using tensorferry::detail::CopyEntry;
using tensorferry::detail::kCopyKernelThreads;

// Loads that each thread has in flight before its first store; they hide the latency of HBM, NVLink and PCIe.
constexpr unsigned kLoadsInFlight = 8;

// A team of kTeam threads copies one entry at a time. Streaming loads and stores keep the model's data in L2.
template <unsigned kTeam, class Word>
__device__ __forceinline__ void copy_words(uint64_t destination, uint64_t source, unsigned count) {
  const unsigned lane = threadIdx.x % kTeam;
  auto* to = reinterpret_cast<Word*>(destination) + lane;
  const auto* from = reinterpret_cast<const Word*>(source) + lane;
  constexpr int kRound = kLoadsInFlight * kTeam;
#pragma unroll 1
  for (int left = static_cast<int>(count - lane); left > 0; left -= kRound, to += kRound, from += kRound) {
    Word words[kLoadsInFlight] = {};
#pragma unroll
    for (int k = 0; k < kRound; k += kTeam) {
      if (k < left) words[k / kTeam] = __ldcs(from + k);
    }
#pragma unroll
    for (int k = 0; k < kRound; k += kTeam) {
      if (k < left) __stcs(to + k, words[k / kTeam]);
    }
  }
}

// Both addresses must have the same remainder modulo the word size.
template <unsigned kTeam, class Word>
__device__ __forceinline__ void copy_with_ragged_ends(uint64_t destination, uint64_t source, unsigned length) {
  constexpr unsigned kSize = sizeof(Word);
  const unsigned head = min(length, static_cast<unsigned>(-destination % kSize));
  const unsigned words = (length - head) / kSize;
#pragma unroll 1
  for (unsigned i = threadIdx.x % kTeam; i < length - words * kSize; i += kTeam) {
    const unsigned at = i < head ? i : i + words * kSize;
    reinterpret_cast<char*>(destination)[at] = reinterpret_cast<const char*>(source)[at];
  }
  copy_words<kTeam, Word>(destination + head, source + head, words);
}

template <unsigned kTeam>
__device__ __forceinline__ void copy_window(const CopyEntry* window, unsigned size) {
#pragma unroll 1
  for (unsigned i = threadIdx.x / kTeam; i < size; i += kCopyKernelThreads / kTeam) {
    const CopyEntry entry = window[i];
    const auto mismatch = static_cast<unsigned>(entry.destination() ^ entry.source());
    if (mismatch % sizeof(uint4) == 0) {
      copy_with_ragged_ends<kTeam, uint4>(entry.destination(), entry.source(), entry.length());
    } else if (mismatch % sizeof(unsigned) == 0) {
      copy_with_ragged_ends<kTeam, unsigned>(entry.destination(), entry.source(), entry.length());
    } else {
      copy_words<kTeam, char>(entry.destination(), entry.source(), entry.length());
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kCopyKernelThreads, 1)
    tensorferry_copy(const tensorferry::detail::CopyList list) {
  __shared__ CopyEntry window[kCopyKernelThreads];
  const unsigned end = list.count * (blockIdx.x + 1) / gridDim.x;
  for (unsigned first = list.count * blockIdx.x / gridDim.x; first < end; first += kCopyKernelThreads) {
    // The list is in host memory: fetching a window at once pays the PCIe latency once.
    const unsigned size = min(end - first, kCopyKernelThreads);
    if (threadIdx.x < size) window[threadIdx.x] = list[first + threadIdx.x];
    __syncthreads();
    // A thread moves 128 bytes at once, so a whole warp would be mostly idle on small pieces.
    if (list.mean_length < 2048) {
      copy_window<8>(window, size);
    } else {
      copy_window<32>(window, size);
    }
    __syncthreads();
  }
}
