#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "memory/piece_list.h"
#include "platform/copy_entry.h"
#include "tensorferry/transfer.h"

namespace tensorferry::detail {

struct StoragePlan;

// The resolved pieces of a transfer between one local and one remote place. None is empty.
struct Plan {
  // Where a piece starts, in units from its batch's bases. At 512 B a piece, writing 64-bit addresses would take the
  // CPU longer than the GPU takes for the copy.
  struct Piece {
    uint32_t local;
    uint32_t remote;
  };

  // Consecutive pieces with the same length, regions and bases, which paths handle in one tight loop.
  struct Batch {
    uint64_t length = 0;
    uint64_t local_base = 0;
    uint64_t remote_base = 0;
    uint32_t first = 0;
    uint32_t count = 0;
    uint32_t local_region = 0;
    uint32_t remote_region = 0;
  };

  Direction direction = Direction::Read;
  std::vector<RegionRef> local_regions;
  std::vector<RegionRef> remote_regions;
  std::vector<Batch> batches;
  std::shared_ptr<Piece[]> pieces;  // NOLINT(modernize-avoid-c-arrays): a vector would zero them first.
  unsigned local_unit = 0;          // As powers of two.
  unsigned remote_unit = 0;
  bool is_aligned_in_regions = true;  // Whether each piece also starts a whole number of units into its region.
  uint64_t piece_count = 0;           // With a grid, of cells.
  uint64_t bytes = 0;
  // Resharding makes millions of slices, too many to list. A piece is then the first cell of a grid.
  CopyGrid grid;
  std::shared_ptr<const std::vector<Piece>> cell_offsets;  // In bytes; null without a grid.
  RegionRef lease;                                         // Null if the transfer has none.
  bool is_for_kernels = false;  // It has no pieces: a device link wants to write anywhere in its remote regions.
  // With it, the plan lists only its local regions and its totals, and is the transfer's only one.
  std::shared_ptr<const StoragePlan> storage;

  bool is_read() const { return direction == Direction::Read; }
  const Place& local_place() const { return local_regions.front()->place; }
  const Place& remote_place() const { return remote_regions.front()->place; }
  bool has_vram() const { return local_place().is_vram() || remote_place().is_vram(); }
  bool is_between_vram() const { return local_place().is_vram() && remote_place().is_vram(); }
  Gpu* local_gpu() const { return local_regions.front()->gpu; }
};

using PlanRef = std::shared_ptr<const Plan>;

// One plan for each pairing of places in the transfer; nearly always one, and none if there are no bytes to move.
std::vector<PlanRef> make_plans(Direction direction, const PreparedList& local, Indices local_indices,
                                const PreparedList& remote, Indices remote_indices, const RegionRef& lease = nullptr);

// Throws if the plan would write to a read-only region.
void require_writable(const Plan& plan);

// Whole pieces of one batch, or a part of one piece.
struct Slice {
  const Plan::Batch& batch;
  std::span<const Plan::Piece> pieces;
  uint64_t length;
  AddressScale local_scale;
  AddressScale remote_scale;

  uint64_t local(const Plan::Piece& piece) const { return local_scale.address(piece.local); }
  uint64_t remote(const Plan::Piece& piece) const { return remote_scale.address(piece.remote); }
};

// Cuts a plan into portions of bounded size.
class PlanCursor {
 public:
  explicit PlanCursor(const Plan& plan) : plan_(&plan) {}

  bool done() const { return batch_ == plan_->batches.size(); }

  // Calls `visit` for each slice of the next portion and returns its bytes. The same limits give the same portion.
  template <class Visit>
  uint64_t take(uint64_t max_bytes, uint64_t max_pieces, Visit&& visit) {
    uint64_t bytes = 0;
    while (!done() && bytes < max_bytes && max_pieces > 0) {
      const Plan::Batch& batch = plan_->batches[batch_];
      const uint64_t room = max_bytes - bytes;
      const uint64_t length = std::min(batch.length - offset_, room);
      // Only a piece that no portion can hold is split.
      if (length < batch.length && bytes > 0 && batch.length <= max_bytes) break;
      Slice slice = plan_->cell_offsets ? rest_of_grid() : rest_of_batch();
      const uint64_t left = slice.pieces.size();
      const uint64_t count = length < batch.length ? 1 : std::min({room / length, left, max_pieces});
      slice.pieces = slice.pieces.first(count);
      slice.length = length;
      slice.local_scale.base += offset_;
      slice.remote_scale.base += offset_;
      visit(slice);
      bytes += count * length;
      max_pieces -= count;
      offset_ += length;
      if (offset_ < batch.length) break;
      offset_ = 0;
      if (plan_->cell_offsets) {
        cell_ = count == left ? 0 : cell_ + count;
        skip_pieces(count == left ? 1 : 0);
      } else {
        skip_pieces(count);
      }
    }
    return bytes;
  }

  // Instead of take(), for a copier that knows the grid: the slices hold only first cells. Returns their number.
  template <class Visit>
  uint64_t take_grids(uint64_t max_grids, Visit&& visit) {
    uint64_t grids = 0;
    while (!done() && grids < max_grids) {
      Slice slice = rest_of_batch();
      slice.pieces = slice.pieces.first(std::min<uint64_t>(slice.pieces.size(), max_grids - grids));
      visit(slice);
      grids += slice.pieces.size();
      skip_pieces(slice.pieces.size());
    }
    return grids;
  }

 private:
  Slice rest_of_batch() const {
    const Plan::Batch& batch = plan_->batches[batch_];
    return {batch,
            {plan_->pieces.get() + batch.first + piece_, batch.count - piece_},
            batch.length,
            {batch.local_base, plan_->local_unit},
            {batch.remote_base, plan_->remote_unit}};
  }

  Slice rest_of_grid() const {
    const Slice rest = rest_of_batch();
    const Plan::Piece& first = rest.pieces.front();
    return {rest.batch,
            std::span(*plan_->cell_offsets).subspan(cell_),
            rest.length,
            {rest.local(first)},
            {rest.remote(first)}};
  }

  void skip_pieces(uint64_t count) {
    piece_ += count;
    if (piece_ < plan_->batches[batch_].count) return;
    piece_ = 0;
    ++batch_;
  }

  const Plan* plan_;
  size_t batch_ = 0;
  uint64_t piece_ = 0;
  uint64_t cell_ = 0;
  uint64_t offset_ = 0;
};

}  // namespace tensorferry::detail
