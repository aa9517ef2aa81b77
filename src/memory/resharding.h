#pragma once

#include <functional>
#include <span>
#include <vector>

#include "memory/kv_layout.h"
#include "memory/plan.h"

namespace tensorferry::detail {

// Where the blocks of a KV cache lie.
struct KvPlanes {
  struct Plane {
    uint64_t address;
    RegionRef region;
  };

  // Gives the region that holds a range, or throws.
  using Locate = std::function<RegionRef(size_t plane, uint64_t address, uint64_t length)>;

  KvPlanes(const KvLayout& cache_layout, std::span<const Run> runs, const Locate& locate);

  KvLayout layout;
  uint64_t blocks = 0;
  uint64_t stride = 0;
  std::vector<Plane> planes;
};

// The plans between two caches. Their cost does not depend on the number of slices, and hardly on the layers: the
// planes share one list of pieces, and each piece stands for a grid of tokens and heads.
class Resharding {
 public:
  Resharding(const KvPlanes& local, const KvPlanes& remote);

  // Null if there are no blocks.
  PlanRef plan(Direction direction, std::span<const int64_t> local_blocks, std::span<const int64_t> remote_blocks,
               const RegionRef& lease) const;

 private:
  // One cache's part in a piece, which is the common heads of the most tokens that divide both block sizes.
  struct Side {
    Side(const KvPlanes& cache, uint32_t first_head, uint32_t piece_tokens);

    uint32_t offset_of(std::span<const int64_t> ids, uint64_t piece, const char* name) const;

    uint64_t blocks;
    uint32_t block_size;
    uint64_t block_stride;
    uint32_t pieces_per_block;
    uint32_t token_step;
    uint32_t head_step;
    uint64_t piece_stride;
    uint64_t head_offset;
    unsigned unit = 0;
  };

  void lay_out_grid(uint32_t heads, uint64_t slice_bytes);

  uint32_t piece_tokens_;
  Side local_;
  Side remote_;
  Plan pattern_;  // For a read; it lacks the pieces.
};

}  // namespace tensorferry::detail
