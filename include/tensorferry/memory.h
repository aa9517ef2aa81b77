#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tensorferry/export.h"

namespace tensorferry {

namespace detail {
struct PreparedList;
}

// The numbers travel between agents and never change.
enum class MemoryType : uint8_t { Dram = 0, Vram = 1 };

// `count` pieces of `length` bytes whose starts lie `stride` bytes apart.
struct Run {
  uint64_t address = 0;
  uint64_t length = 0;
  uint64_t stride = 0;
  uint64_t count = 1;
};

// Describes one registration, of this agent or of a peer.
struct TENSORFERRY_API Region {
  uint64_t address = 0;
  uint64_t length = 0;
  MemoryType type = MemoryType::Dram;
  uint64_t generation = 0;  // Tells apart registrations of the same address.

  // The whole region, cut into blocks. Its length must be a multiple of `block_length`.
  Run blocks(uint64_t block_length) const;
};

// Pieces that were checked against the registrations once, so that transfers can pick them by index.
class TENSORFERRY_API PieceList {
 public:
  uint64_t size() const;

 private:
  friend class Agent;
  friend class Peer;
  explicit PieceList(std::shared_ptr<const detail::PreparedList> list) : list_(std::move(list)) {}
  std::shared_ptr<const detail::PreparedList> list_;
};

// A view of 32-bit or 64-bit indices into a PieceList. The default picks every piece in order.
class Indices {
 public:
  Indices() = default;
  Indices(std::span<const int32_t> values) : data_(values.data()), size_(values.size()), width_(sizeof(int32_t)) {}
  Indices(std::span<const int64_t> values) : data_(values.data()), size_(values.size()), width_(sizeof(int64_t)) {}
  template <class Integer>
  Indices(const std::vector<Integer>& values) : Indices(std::span<const Integer>(values)) {}

  bool picks_all() const { return width_ == 0; }
  const void* data() const { return data_; }
  size_t size() const { return size_; }
  size_t width() const { return width_; }

 private:
  const void* data_ = nullptr;
  size_t size_ = 0;
  size_t width_ = 0;
};

// Zeroed, page-aligned DRAM that peers on this host map once it is registered, and then copy without system calls.
TENSORFERRY_API std::shared_ptr<std::byte> allocate_shared_memory(size_t length);

}  // namespace tensorferry
