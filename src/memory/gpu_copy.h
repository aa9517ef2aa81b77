#pragma once

#include "memory/gpu_queue.h"
#include "memory/job.h"

namespace tensorferry::detail {

// Both are called in the loop.

// For memory that `gpu` can reach on both sides.
void start_gpu_copy(GpuQueue& queue, Gpu& gpu, CopyRef copy);

// Between VRAM on `gpu` and pageable DRAM of this process, through pinned blocks.
void start_staged_copy(GpuQueue& queue, Gpu& gpu, CopyRef copy);

}  // namespace tensorferry::detail
