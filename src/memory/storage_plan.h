#pragma once

#include <span>
#include <vector>

#include "memory/plan.h"

namespace tensorferry::detail {

struct StoredPiece {
  uint64_t offset = 0;
  uint64_t address = 0;
  uint64_t length = 0;
  Gpu* gpu = nullptr;  // Null for DRAM.

  uint64_t end() const { return offset + length; }
};

using StoredPieces = std::vector<StoredPiece>;

inline uint64_t total_length(const StoredPieces& pieces) {
  uint64_t bytes = 0;
  for (const StoredPiece& piece : pieces) bytes += piece.length;
  return bytes;
}

// The pieces of a transfer to or from storage, by file or object and in the order of their offsets. None is empty.
struct StoragePlan {
  struct Item {
    StoredRef stored;
    StoredPieces pieces = {};
    uint64_t bytes = 0;
    uint64_t end = 0;  // Of the piece that reaches furthest.
  };

  std::vector<Item> items;

  StoredItem::Kind kind() const { return items.front().stored->kind; }
};

// One plan, or none if no piece is picked.
std::vector<PlanRef> make_storage_plans(Direction direction, const PreparedList& local, Indices local_indices,
                                        const PreparedList& stored, Indices stored_indices);

// Hands out pieces in portions, cutting them where it must.
class StoredCursor {
 public:
  explicit StoredCursor(std::span<const StoredPiece> pieces = {}) : pieces_(pieces) {}

  bool done() const { return pieces_.empty(); }

  // What is left of the current piece.
  StoredPiece peek() const {
    const StoredPiece& piece = pieces_.front();
    return {piece.offset + taken_, piece.address + taken_, piece.length - taken_, piece.gpu};
  }

  StoredPiece take(uint64_t most_bytes) {
    StoredPiece piece = peek();
    piece.length = std::min(piece.length, most_bytes);
    taken_ += piece.length;
    if (taken_ == pieces_.front().length) *this = StoredCursor(pieces_.subspan(1));
    return piece;
  }

 private:
  std::span<const StoredPiece> pieces_;
  uint64_t taken_ = 0;
};

}  // namespace tensorferry::detail
