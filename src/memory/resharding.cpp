#include "memory/resharding.h"

#include <bit>
#include <numeric>
#include <unordered_map>

#include "base/limits.h"

namespace tensorferry::detail {
namespace {

constexpr uint64_t kCoarsestAlignment = uint64_t{1} << 24;

template <class Value>
void require_equal(const char* what, const Value& local, const Value& remote) {
  if (local != remote) {
    fail(ErrorCode::InvalidArgument, "the caches cannot be paired: {} is {} in the local one and {} in the remote one",
         what, local, remote);
  }
}

uint32_t end_of_heads(const KvLayout& layout) { return layout.first_head() + layout.local_heads(); }

// Also checks that the two are of one model.
uint32_t common_tokens(const KvLayout& local, const KvLayout& remote) {
  require_equal("mla", local.mla, remote.mla);
  require_equal("layers", local.layers, remote.layers);
  require_equal("kv_heads", local.kv_heads, remote.kv_heads);
  require_equal("head_size", local.head_size, remote.head_size);
  require_equal<std::string>("the element type", to_string(local.type), to_string(remote.type));
  if (local.first_head() >= end_of_heads(remote) || remote.first_head() >= end_of_heads(local)) {
    fail(ErrorCode::InvalidArgument,
         "the caches cannot be paired: rank {} of {} has heads {} to {}, and rank {} of {} has heads {} to {}",
         local.tp_rank, local.tp_size, local.first_head(), end_of_heads(local) - 1, remote.tp_rank, remote.tp_size,
         remote.first_head(), end_of_heads(remote) - 1);
  }
  return std::gcd(local.block_size, remote.block_size);
}

uint32_t first_common_head(const KvPlanes& a, const KvPlanes& b) {
  return std::max(a.layout.first_head(), b.layout.first_head());
}

// Numbers the regions of a cache as a plan does, and gives each plane's number.
std::vector<uint32_t> number_regions(const KvPlanes& cache, std::vector<RegionRef>& regions) {
  std::unordered_map<uint64_t, uint32_t> known;
  std::vector<uint32_t> numbers;
  for (const KvPlanes::Plane& plane : cache.planes) {
    numbers.push_back(known.try_emplace(plane.region->generation, regions.size()).first->second);
    if (numbers.back() == regions.size()) regions.push_back(plane.region);
  }
  return numbers;
}

// Planes may interleave, as where keys and values alternate by block, so their blocks are compared within a stride.
void require_apart(const KvPlanes& cache, uint64_t span) {
  std::vector<std::pair<uint64_t, size_t>> starts;
  for (const KvPlanes::Plane& plane : cache.planes) starts.emplace_back(plane.address, starts.size());
  std::sort(starts.begin(), starts.end());
  const uint64_t block_bytes = cache.layout.block_bytes();
  for (size_t i = 1; i < starts.size(); ++i) {
    const uint64_t gap = starts[i].first - starts[i - 1].first;
    if (gap >= span || (gap % cache.stride >= block_bytes && cache.stride - gap % cache.stride >= block_bytes))
      continue;
    fail(ErrorCode::InvalidArgument, "planes {} and {} overlap", starts[i - 1].second, starts[i].second);
  }
}

}  // namespace

KvPlanes::KvPlanes(const KvLayout& cache_layout, std::span<const Run> runs, const Locate& locate)
    : layout(cache_layout) {
  if (runs.size() != layout.planes()) {
    fail(ErrorCode::InvalidArgument, "{} layers {} MLA have {} planes, not {}", layout.layers,
         layout.mla ? "with" : "without", layout.planes(), runs.size());
  }
  const uint64_t block_bytes = layout.block_bytes();
  blocks = runs.front().count;
  stride = blocks == 1 ? block_bytes : runs.front().stride;
  uint64_t span = 0;
  if (blocks == 0 || stride < block_bytes || __builtin_mul_overflow(blocks - 1, stride, &span) ||
      __builtin_add_overflow(span, block_bytes, &span)) {
    fail(ErrorCode::InvalidArgument, "a plane cannot have {} blocks of {} bytes that lie {} apart", blocks, block_bytes,
         stride);
  }
  for (const Run& run : runs) {
    const size_t number = planes.size();
    if (run.length != block_bytes) {
      fail(ErrorCode::InvalidArgument, "plane {} has blocks of {} bytes, but the layout gives {}", number, run.length,
           block_bytes);
    }
    if (run.count != blocks || (blocks > 1 && run.stride != stride)) {
      fail(ErrorCode::InvalidArgument, "plane {} differs from the first in its number of blocks or their stride",
           number);
    }
    planes.push_back({run.address, locate(number, run.address, span)});
    if (planes.back().region->place != planes.front().region->place) {
      fail(ErrorCode::InvalidArgument, "plane {} is not in the same kind of memory, on the same device, as the first",
           number);
    }
  }
  require_apart(*this, span);
}

Resharding::Side::Side(const KvPlanes& cache, uint32_t first_head, uint32_t piece_tokens)
    : blocks(cache.blocks),
      block_size(cache.layout.block_size),
      block_stride(cache.stride),
      pieces_per_block(block_size / piece_tokens),
      token_step(head_bytes(cache.layout) * (cache.layout.head_major ? 1 : cache.layout.local_heads())),
      head_step(head_bytes(cache.layout) * (cache.layout.head_major ? block_size : 1)),
      piece_stride(pieces_per_block == 1 ? 0 : uint64_t{token_step} * piece_tokens),
      head_offset(uint64_t{first_head - cache.layout.first_head()} * head_step) {
  uint64_t offset_bits = kCoarsestAlignment | block_stride | piece_stride;
  for (const KvPlanes::Plane& plane : cache.planes) offset_bits |= plane.address + head_offset - plane.region->address;
  unit = std::countr_zero(offset_bits);
  if (((blocks - 1) * block_stride + cache.layout.block_bytes()) >> unit > UINT32_MAX) {
    fail(ErrorCode::LimitExceeded, "a plane whose slices are aligned to only {} bytes can span at most {} GiB",
         uint64_t{1} << unit, uint64_t{4} << unit);
  }
}

uint32_t Resharding::Side::offset_of(std::span<const int64_t> ids, uint64_t piece, const char* name) const {
  const uint64_t position = piece / pieces_per_block;
  const auto id = static_cast<uint64_t>(ids[position]);
  if (id >= blocks) {
    fail(ErrorCode::InvalidArgument, "{} block {} at position {} is out of range for a cache of {} blocks", name,
         ids[position], position, blocks);
  }
  return static_cast<uint32_t>((id * block_stride + piece % pieces_per_block * piece_stride) >> unit);
}

Resharding::Resharding(const KvPlanes& local, const KvPlanes& remote)
    : piece_tokens_(common_tokens(local.layout, remote.layout)),
      local_(local, first_common_head(local, remote), piece_tokens_),
      remote_(remote, first_common_head(local, remote), piece_tokens_) {
  const std::vector<uint32_t> local_numbers = number_regions(local, pattern_.local_regions);
  const std::vector<uint32_t> remote_numbers = number_regions(remote, pattern_.remote_regions);
  for (size_t i = 0; i < local.planes.size(); ++i) {
    pattern_.batches.push_back({0, local.planes[i].address + local_.head_offset,
                                remote.planes[i].address + remote_.head_offset, 0, 0, local_numbers[i],
                                remote_numbers[i]});
  }
  pattern_.local_unit = local_.unit;
  pattern_.remote_unit = remote_.unit;
  lay_out_grid(std::min(end_of_heads(local.layout), end_of_heads(remote.layout)) - first_common_head(local, remote),
               head_bytes(local.layout));
}

void Resharding::lay_out_grid(uint32_t heads, uint64_t slice_bytes) {
  struct Axis {
    uint32_t count;
    uint32_t local_step;
    uint32_t remote_step;
  };
  std::array axes{Axis{heads, local_.head_step, remote_.head_step},
                  Axis{piece_tokens_, local_.token_step, remote_.token_step}};
  if (axes[1].local_step < axes[0].local_step) std::swap(axes[0], axes[1]);
  // An axis along which the slices touch on both sides only makes them longer.
  for (const size_t i : {0, 1, 0}) {
    Axis& axis = axes.at(i);
    if (axis.local_step == slice_bytes && axis.remote_step == slice_bytes) slice_bytes *= std::exchange(axis.count, 1);
  }
  for (Plan::Batch& batch : pattern_.batches) batch.length = slice_bytes;
  CopyGrid& grid = pattern_.grid;
  grid = {axes[0].count * axes[1].count,
          axes[0].count,
          {axes[0].local_step, axes[1].local_step},
          {axes[0].remote_step, axes[1].remote_step}};
  if (grid.cells == 1) return;
  std::vector<Plan::Piece> offsets;
  for (uint32_t cell = 0; cell < grid.cells; ++cell)
    offsets.push_back({grid.offset(cell, grid.destination), grid.offset(cell, grid.source)});
  pattern_.cell_offsets = std::make_shared<const std::vector<Plan::Piece>>(std::move(offsets));
}

PlanRef Resharding::plan(Direction direction, std::span<const int64_t> local_blocks,
                         std::span<const int64_t> remote_blocks, const RegionRef& lease) const {
  const uint64_t count =
      std::min(local_blocks.size() * local_.pieces_per_block, remote_blocks.size() * remote_.pieces_per_block);
  // A sequence may end within the last block of either list, but no block may be left over.
  if (local_blocks.size() * local_.pieces_per_block >= count + local_.pieces_per_block ||
      remote_blocks.size() * remote_.pieces_per_block >= count + remote_.pieces_per_block) {
    fail(ErrorCode::InvalidArgument, "the lists are unequal: {} local blocks of {} tokens, {} remote blocks of {}",
         local_blocks.size(), local_.block_size, remote_blocks.size(), remote_.block_size);
  }
  if (count == 0) return nullptr;
  if (count > kMaxTransferPieces) {
    fail(ErrorCode::LimitExceeded, "a transfer has {} pieces in each plane; the limit is {}", count,
         kMaxTransferPieces);
  }
  auto plan = std::make_shared<Plan>(pattern_);
  plan->direction = direction;
  require_writable(*plan);
  if (!plan->is_read()) std::swap(plan->grid.destination, plan->grid.source);
  plan->lease = lease;
  plan->pieces.reset(new Plan::Piece[count]);
  for (uint64_t piece = 0; piece < count; ++piece) {
    plan->pieces.get()[piece] = {local_.offset_of(local_blocks, piece, "local"),
                                 remote_.offset_of(remote_blocks, piece, "remote")};
  }
  for (Plan::Batch& batch : plan->batches) batch.count = static_cast<uint32_t>(count);
  plan->piece_count = count * plan->batches.size() * plan->grid.cells;
  plan->bytes = plan->piece_count * plan->batches.front().length;
  return plan;
}

}  // namespace tensorferry::detail
