// No thread reads what another writes, so any grid will do.
#include "touch_up.h"

namespace tensorferry::nccl_ep {
namespace {

// The indices that one thread takes.
struct Share {
  uint64_t first;
  uint64_t step;
};

__device__ void store(Integers array, uint64_t index, int64_t value) {
  if (array.data == nullptr) return;
  if (array.is_wide) {
    static_cast<int64_t*>(array.data)[index] = value;
  } else {
    static_cast<int32_t*>(array.data)[index] = static_cast<int32_t>(value);
  }
}

__device__ void clear_rows(Words array, uint64_t begin, uint64_t end, Share share) {
  if (array.data == nullptr) return;
  for (uint64_t word = begin * array.per_row + share.first; word < end * array.per_row; word += share.step) {
    array.data[word] = 0;
  }
}

__device__ void transpose_scales(const TouchUp& work, uint32_t expert, uint32_t rows, Share share) {
  const uint32_t per_row = work.scale_rows.per_row;
  const uint64_t first = uint64_t{expert} * work.rows_per_expert * per_row;
  for (uint32_t word = share.first; word < rows * per_row; word += share.step) {
    work.scale_rows.data[first + word] =
        work.scale_columns[first + word % per_row * work.rows_per_expert + word / per_row];
  }
}

__device__ void follow_counts(const TouchUp& work, Share share) {
  uint32_t offset = 0;
  for (uint32_t expert = 0; expert < work.experts; ++expert) {
    const uint32_t rows = work.expert_counts[expert];
    const uint32_t padded = (rows + work.alignment - 1) & ~(work.alignment - 1);
    if (share.first == 0) {
      store(work.padded_counts, expert, padded);
      store(work.offsets, expert, offset);
    }
    clear_rows(work.padded_rows, offset + rows, offset + padded, share);
    clear_rows(work.padded_scales, offset + rows, offset + padded, share);
    clear_rows(work.padded_weights, offset + rows, offset + padded, share);
    if (work.scale_columns != nullptr) transpose_scales(work, expert, rows, share);
    offset += padded;
  }
  if (share.first != 0) return;
  uint32_t tokens = 0;
  for (uint32_t rank = 0; work.rank_counts != nullptr && rank < work.ranks; ++rank) tokens += work.rank_counts[rank];
  store(work.total, 0, work.rank_counts != nullptr ? tokens : offset);
}

}  // namespace
}  // namespace tensorferry::nccl_ep

extern "C" __global__ void tensorferry_touch_up(const tensorferry::nccl_ep::TouchUp work) {
  const tensorferry::nccl_ep::Share share{uint64_t{blockIdx.x} * blockDim.x + threadIdx.x,
                                          uint64_t{gridDim.x} * blockDim.x};
  for (uint64_t index = share.first; index < work.id_count; index += share.step) {
    const int32_t id = index < work.local_id_count ? work.local_ids[index] : -1;
    tensorferry::nccl_ep::store(work.ids, index, id < 0 ? -1 : id + work.first_expert);
    if (index >= work.local_id_count && work.weights != nullptr) work.weights[index] = 0;
  }
  for (uint64_t rank = share.first; work.mask != nullptr && rank < work.ranks; rank += share.step) work.mask[rank] ^= 1;
  if (work.expert_counts != nullptr) tensorferry::nccl_ep::follow_counts(work, share);
}
