#include "memory/kv_layout.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace tensorferry {
namespace {

using detail::fail;

struct TypeInfo {
  const char* name;
  uint32_t bytes;
};

constexpr std::array kTypes{TypeInfo{"float32", 4},       TypeInfo{"float16", 2},     TypeInfo{"bfloat16", 2},
                            TypeInfo{"float8_e4m3fn", 1}, TypeInfo{"float8_e5m2", 1}, TypeInfo{"int8", 1},
                            TypeInfo{"uint8", 1}};

constexpr uint32_t kMostOfEach = 65536;
constexpr uint32_t kMostRanks = 4096;
constexpr uint64_t kMostBlockBytes = uint64_t{1} << 30;
constexpr uint64_t kMostBlockSlices = uint64_t{1} << 20;

void require_between(const char* name, uint32_t value, uint32_t most) {
  if (value == 0 || value > most)
    fail(ErrorCode::InvalidArgument, "{} must be from 1 to {}, not {}", name, most, value);
}

uint32_t heads_of(const KvLayout& layout) { return std::max(layout.kv_heads / layout.tp_size, 1U); }

void validate(const KvLayout& layout) {
  require_between("layers", layout.layers, kMostOfEach);
  require_between("kv_heads", layout.kv_heads, kMostOfEach);
  require_between("head_size", layout.head_size, kMostOfEach);
  require_between("block_size", layout.block_size, kMostOfEach);
  require_between("tp_size", layout.tp_size, kMostRanks);
  if (static_cast<size_t>(layout.type) >= kTypes.size())
    fail(ErrorCode::InvalidArgument, "the element type is unknown");
  if (layout.tp_rank >= layout.tp_size) {
    fail(ErrorCode::InvalidArgument, "tp_rank {} is not below tp_size {}", layout.tp_rank, layout.tp_size);
  }
  if (layout.mla && layout.kv_heads != 1)
    fail(ErrorCode::InvalidArgument, "with MLA kv_heads is 1, not {}", layout.kv_heads);
  if (layout.kv_heads % layout.tp_size != 0 && layout.tp_size % layout.kv_heads != 0) {
    fail(ErrorCode::InvalidArgument, "{} KV heads cannot be shared evenly among {} ranks", layout.kv_heads,
         layout.tp_size);
  }
  const uint64_t slices = uint64_t{heads_of(layout)} * layout.block_size;
  if (slices > kMostBlockSlices || slices * detail::head_bytes(layout) > kMostBlockBytes) {
    fail(ErrorCode::LimitExceeded, "a block can have at most {} bytes and {} tokens times heads", kMostBlockBytes,
         kMostBlockSlices);
  }
}

KvLayout on_rank(KvLayout layout, uint32_t rank, uint32_t size) {
  layout.tp_rank = rank;
  layout.tp_size = size;
  validate(layout);
  return layout;
}

}  // namespace

uint64_t detail::head_bytes(const KvLayout& layout) {
  return uint64_t{layout.head_size} * kTypes.at(static_cast<size_t>(layout.type)).bytes;
}

const char* detail::to_string(KvType type) { return kTypes.at(static_cast<size_t>(type)).name; }

uint32_t KvLayout::planes() const {
  validate(*this);
  return mla ? layers : 2 * layers;
}

uint32_t KvLayout::first_head() const {
  validate(*this);
  return tp_rank * kv_heads / tp_size;
}

uint32_t KvLayout::local_heads() const {
  validate(*this);
  return heads_of(*this);
}

uint64_t KvLayout::block_bytes() const {
  const uint64_t slices = uint64_t{local_heads()} * block_size;
  return slices * detail::head_bytes(*this);
}

std::vector<uint32_t> KvLayout::sources(uint32_t source_tp_size) const {
  const uint32_t first = first_head();
  const uint32_t heads_there = heads_of(on_rank(*this, 0, source_tp_size));
  const uint32_t copies_here = std::max(tp_size / kv_heads, 1U);
  const uint32_t copies_there = std::max(source_tp_size / kv_heads, 1U);
  std::vector<uint32_t> ranks;
  for (uint32_t share = first / heads_there; share * heads_there < first + heads_of(*this); ++share) {
    ranks.push_back(share * copies_there + tp_rank % copies_here % copies_there);
  }
  return ranks;
}

std::vector<uint32_t> KvLayout::destinations(uint32_t destination_tp_size) const {
  validate(*this);
  on_rank(*this, 0, destination_tp_size);
  std::vector<uint32_t> ranks;
  for (uint32_t rank = 0; rank < destination_tp_size; ++rank) {
    const std::vector<uint32_t> theirs = on_rank(*this, rank, destination_tp_size).sources(tp_size);
    if (std::binary_search(theirs.begin(), theirs.end(), tp_rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace tensorferry
