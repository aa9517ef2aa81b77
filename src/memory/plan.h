#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "memory/piece_list.h"
#include "platform/copy_entry.h"
#include "tensorferry/transfer.h"

namespace tensorferry::detail {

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
  uint64_t piece_count = 0;
  uint64_t bytes = 0;

  bool is_read() const { return direction == Direction::Read; }
  const Place& local_place() const { return local_regions.front()->place; }
  const Place& remote_place() const { return remote_regions.front()->place; }
  Gpu* local_gpu() const { return local_regions.front()->gpu; }
};

using PlanRef = std::shared_ptr<const Plan>;

// One plan for each pairing of places in the transfer; nearly always one, and none if there are no bytes to move.
std::vector<PlanRef> make_plans(Direction direction, const PreparedList& local, Indices local_indices,
                                const PreparedList& remote, Indices remote_indices);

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
      const uint64_t count = length < batch.length ? 1 : std::min({room / length, batch.count - piece_, max_pieces});
      visit(Slice{batch,
                  {plan_->pieces.get() + batch.first + piece_, count},
                  length,
                  {batch.local_base + offset_, plan_->local_unit},
                  {batch.remote_base + offset_, plan_->remote_unit}});
      bytes += count * length;
      max_pieces -= count;
      offset_ += length;
      if (offset_ < batch.length) break;
      offset_ = 0;
      piece_ += count;
      if (piece_ < batch.count) continue;
      piece_ = 0;
      ++batch_;
    }
    return bytes;
  }

 private:
  const Plan* plan_;
  size_t batch_ = 0;
  uint64_t piece_ = 0;
  uint64_t offset_ = 0;
};

}  // namespace tensorferry::detail
