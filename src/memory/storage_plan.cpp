#include "memory/storage_plan.h"

#include <unordered_map>
#include <unordered_set>

#include "memory/indices.h"
#include "memory/pairing.h"

namespace tensorferry::detail {
namespace {

void sort_and_join(StoredPieces& pieces) {
  const auto by_offset = [](const StoredPiece& a, const StoredPiece& b) { return a.offset < b.offset; };
  if (!std::is_sorted(pieces.begin(), pieces.end(), by_offset)) std::sort(pieces.begin(), pieces.end(), by_offset);
  size_t kept = 0;
  for (const StoredPiece& piece : pieces) {
    StoredPiece* last = kept == 0 ? nullptr : &pieces[kept - 1];
    if (last != nullptr && last->end() == piece.offset && last->address + last->length == piece.address &&
        last->gpu == piece.gpu) {
      last->length += piece.length;
    } else {
      pieces[kept++] = piece;
    }
  }
  pieces.resize(kept);
}

void require_clear_write(const StoragePlan::Item& item) {
  const StoredItem& stored = *item.stored;
  if (stored.read_only) fail(ErrorCode::InvalidArgument, "{} is read-only", stored.describe());
  const bool is_object = stored.kind == StoredItem::Kind::Object;
  uint64_t end = 0;
  for (const StoredPiece& piece : item.pieces) {
    if (piece.offset < end) {
      fail(ErrorCode::InvalidArgument, "two pieces would both be written at offset {} of {}", piece.offset,
           stored.describe());
    }
    if (is_object && piece.offset > end) {
      fail(ErrorCode::InvalidArgument, "a write replaces all of {}, but no piece covers offset {}", stored.describe(),
           end);
    }
    end = piece.end();
  }
  if (is_object && end > kMaxObjectBytes) {
    fail(ErrorCode::LimitExceeded, "{} would have {} bytes; the limit is {}", stored.describe(), end, kMaxObjectBytes);
  }
}

class StoragePlanBuilder {
 public:
  StoragePlanBuilder(const PreparedList& local, const PreparedList& stored) : local_(local), stored_(stored) {}

  void add(uint64_t local_index, uint64_t stored_index, size_t position) {
    const IndexedRun& memory = local_.run_of(local_index);
    const IndexedRun& place = stored_.run_of(stored_index);
    require_equal_lengths(memory.length, place.length, position);
    const RegionRef& region = local_.regions[memory.region];
    if (std::exchange(last_region_, region.get()) != region.get() && used_regions_.insert(memory.region).second) {
      plan_.local_regions.push_back(region);
    }
    if (item_ == nullptr || item_->stored != stored_.stored[place.region]) {
      const size_t number = item_numbers_.try_emplace(place.region, storage_.items.size()).first->second;
      if (number == storage_.items.size()) storage_.items.push_back({stored_.stored[place.region]});
      item_ = &storage_.items[number];
    }
    if (memory.length == 0) return;
    item_->pieces.push_back({place.address_of(stored_index), memory.address_of(local_index), memory.length,
                             region->place.is_vram() ? region->gpu : nullptr});
    item_->bytes += memory.length;
    item_->end = std::max(item_->end, item_->pieces.back().end());
    plan_.bytes += memory.length;
    ++plan_.piece_count;
  }

  PlanRef finish(Direction direction) {
    plan_.direction = direction;
    require_writable(plan_);
    for (StoragePlan::Item& item : storage_.items) {
      sort_and_join(item.pieces);
      if (!plan_.is_read()) require_clear_write(item);
    }
    plan_.storage = std::make_shared<StoragePlan>(std::move(storage_));
    return std::make_shared<Plan>(std::move(plan_));
  }

 private:
  const PreparedList& local_;
  const PreparedList& stored_;
  Plan plan_;
  StoragePlan storage_;
  std::unordered_set<uint32_t> used_regions_;
  std::unordered_map<uint32_t, size_t> item_numbers_;
  const RegionRecord* last_region_ = nullptr;
  StoragePlan::Item* item_ = nullptr;
};

}  // namespace

std::vector<PlanRef> make_storage_plans(Direction direction, const PreparedList& local, Indices local_indices,
                                        const PreparedList& stored, Indices stored_indices) {
  const uint64_t count = count_pairs(local, local_indices, stored, stored_indices);
  if (count == 0) return {};
  StoragePlanBuilder builder(local, stored);
  with_indices(local_indices, [&](auto local_values) {
    with_indices(stored_indices, [&](auto stored_values) {
      for (size_t position = 0; position < count; ++position) {
        const uint64_t local_index = checked_index(local, local_values[position], position, "local");
        builder.add(local_index, checked_index(stored, stored_values[position], position, "remote"), position);
      }
    });
  });
  return {builder.finish(direction)};
}

}  // namespace tensorferry::detail
