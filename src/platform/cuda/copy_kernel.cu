// Copies a list of scattered pieces in one launch. A block takes one SM and an equal share of the list.
#include "platform/copy_entry.h"

namespace {

using tensorferry::detail::CopyEntry;
using tensorferry::detail::kCopyKernelThreads;

// Loads that each thread has in flight before its first store; they hide the latency of HBM, NVLink and PCIe.
constexpr unsigned kLoadsInFlight = 8;

// Streaming loads and stores keep the model's data in L2.
template <unsigned kTeam, class Word>
__device__ __forceinline__ void copy_words(char* destination, const char* source, unsigned count, unsigned lane) {
  auto* to = reinterpret_cast<Word*>(destination);
  const auto* from = reinterpret_cast<const Word*>(source);
#pragma unroll 1
  for (unsigned first = lane; first < count; first += kLoadsInFlight * kTeam) {
    Word words[kLoadsInFlight];
#pragma unroll
    for (unsigned k = 0; k < kLoadsInFlight; ++k) {
      if (first + k * kTeam < count) words[k] = __ldcs(from + first + k * kTeam);
    }
#pragma unroll
    for (unsigned k = 0; k < kLoadsInFlight; ++k) {
      if (first + k * kTeam < count) __stcs(to + first + k * kTeam, words[k]);
    }
  }
}

// Both addresses must have the same remainder modulo the word size.
template <unsigned kTeam, class Word>
__device__ __forceinline__ void copy_as(char* destination, const char* source, unsigned length, unsigned lane) {
  constexpr unsigned kSize = sizeof(Word);
  const unsigned head = min(length, static_cast<unsigned>(-reinterpret_cast<uintptr_t>(destination) % kSize));
  const unsigned words = (length - head) / kSize;
  copy_words<kTeam, Word>(destination + head, source + head, words, lane);
#pragma unroll 1
  for (unsigned i = lane; i < length - words * kSize; i += kTeam) {
    const unsigned at = i < head ? i : i + words * kSize;
    destination[at] = source[at];
  }
}

template <unsigned kTeam>
__device__ __forceinline__ void copy_entry(CopyEntry entry, unsigned lane) {
  auto* destination = reinterpret_cast<char*>(entry.destination());
  const auto* source = reinterpret_cast<const char*>(entry.source());
  const auto mismatch = static_cast<unsigned>(entry.destination() ^ entry.source());
  if (mismatch % sizeof(uint4) == 0) {
    copy_as<kTeam, uint4>(destination, source, entry.length(), lane);
  } else if (mismatch % sizeof(unsigned) == 0) {
    copy_as<kTeam, unsigned>(destination, source, entry.length(), lane);
  } else {
    copy_as<kTeam, char>(destination, source, entry.length(), lane);
  }
}

// A team of kTeam threads copies one entry at a time.
template <unsigned kTeam>
__device__ __forceinline__ void copy_window(const CopyEntry* window, unsigned size) {
  for (unsigned i = threadIdx.x / kTeam; i < size; i += kCopyKernelThreads / kTeam) {
    copy_entry<kTeam>(window[i], threadIdx.x % kTeam);
  }
}

}  // namespace

// A thread moves 128 bytes at once, so a whole warp would be mostly idle on small pieces.
extern "C" __global__ void __launch_bounds__(kCopyKernelThreads, 1)
    tensorferry_copy(const CopyEntry* entries, unsigned count, bool small_pieces) {
  __shared__ CopyEntry window[kCopyKernelThreads];
  const unsigned end = count * (blockIdx.x + 1) / gridDim.x;
  for (unsigned first = count * blockIdx.x / gridDim.x; first < end; first += kCopyKernelThreads) {
    // The list is in host memory: fetching a window at once pays the PCIe latency once.
    const unsigned size = min(end - first, kCopyKernelThreads);
    if (threadIdx.x < size) window[threadIdx.x] = entries[first + threadIdx.x];
    __syncthreads();
    if (small_pieces) {
      copy_window<8>(window, size);
    } else {
      copy_window<32>(window, size);
    }
    __syncthreads();
  }
}
