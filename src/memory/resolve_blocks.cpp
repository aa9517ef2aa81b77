#include "memory/resolve_blocks.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace tensorferry::detail {
namespace {

constexpr size_t kLanes = 4;
constexpr size_t kBlock = 32;

// NOLINTBEGIN(portability-simd-intrinsics): left to itself the compiler multiplies in 64 bits, four times slower.
template <class Index>
class Lanes {
 public:
  [[gnu::target("avx2")]] explicit Lanes(const Stretch& side)
      : indices_(static_cast<const Index*>(side.indices.data())),
        first_(_mm256_set1_epi64x(static_cast<int64_t>(side.run.first))),
        last_offset_(_mm256_set1_epi64x(static_cast<int64_t>(side.run.count - 1))),
        address_(_mm256_set1_epi64x(static_cast<int64_t>(side.run.address))),
        stride_(_mm256_set1_epi64x(static_cast<int64_t>(side.run.stride))) {}

  // Sets a sign bit in `outside` for an index that is not in the run.
  [[gnu::target("avx2")]] __m256i addresses(size_t position, __m256i& outside) const {
    const __m256i offsets = _mm256_sub_epi64(load(indices_ + position), first_);
    outside = _mm256_or_si256(outside, _mm256_or_si256(offsets, _mm256_sub_epi64(last_offset_, offsets)));
    return _mm256_add_epi64(address_, _mm256_mul_epu32(offsets, stride_));
  }

 private:
  [[gnu::target("avx2")]] static __m256i load(const int32_t* indices) {
    return _mm256_cvtepi32_epi64(_mm_loadu_si128(reinterpret_cast<const __m128i*>(indices)));
  }
  [[gnu::target("avx2")]] static __m256i load(const int64_t* indices) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(indices));
  }

  const Index* indices_;
  __m256i first_;
  __m256i last_offset_;
  __m256i address_;
  __m256i stride_;
};

template <class Index>
[[gnu::target("avx2")]] size_t resolve_with_avx2(Stretch local_side, Stretch remote_side, std::span<Plan::Piece> pieces,
                                                 size_t position) {
  const Lanes<Index> local(local_side);
  const Lanes<Index> remote(remote_side);
  for (; position + kBlock <= pieces.size(); position += kBlock) {
    __m256i outside = _mm256_setzero_si256();
    for (size_t i = position; i < position + kBlock; i += kLanes) {
      const __m256i locals = local.addresses(i, outside);
      const __m256i remotes = remote.addresses(i, outside);
      const __m256i even = _mm256_unpacklo_epi64(locals, remotes);
      const __m256i odd = _mm256_unpackhi_epi64(locals, remotes);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(&pieces[i]), _mm256_permute2x128_si256(even, odd, 0x20));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(&pieces[i + 2]), _mm256_permute2x128_si256(even, odd, 0x31));
    }
    if (_mm256_movemask_pd(_mm256_castsi256_pd(outside)) != 0) break;
  }
  return position;
}
// NOLINTEND(portability-simd-intrinsics)

bool fits_32_bits(const IndexedRun& run) { return run.count <= UINT32_MAX && run.stride <= UINT32_MAX; }

}  // namespace

size_t resolve_blocks(Stretch local, Stretch remote, std::span<Plan::Piece> pieces, size_t position) {
  const size_t width = local.indices.width();
  if (!__builtin_cpu_supports("avx2") || local.indices.picks_all() || width != remote.indices.width() ||
      !fits_32_bits(local.run) || !fits_32_bits(remote.run)) {
    return position;
  }
  return (width == sizeof(int32_t) ? resolve_with_avx2<int32_t> : resolve_with_avx2<int64_t>)(local, remote, pieces,
                                                                                              position);
}

}  // namespace tensorferry::detail

#else

size_t tensorferry::detail::resolve_blocks(Stretch, Stretch, std::span<Plan::Piece>, size_t position) {
  return position;
}

#endif
