#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

// Copies between a flat buffer and scattered pieces.
namespace tensorferry::detail {

// The hardware prefetcher cannot guess where the next piece starts, so small pieces would each wait for DRAM.
inline constexpr size_t kPrefetchAhead = 4;

inline void prefetch_piece(const void* piece, size_t length) {
  constexpr size_t kLine = 64;
  constexpr size_t kMostBytes = 512;
  for (size_t at = 0; at < std::min(length, kMostBytes); at += kLine) {
    __builtin_prefetch(static_cast<const char*>(piece) + at);
  }
}

// A position in a list of pieces.
class ScatterCursor {
 public:
  explicit ScatterCursor(std::span<const iovec> pieces) : pieces_(pieces) {}

  bool done() const { return pieces_.empty(); }

  // Both stop early at the last piece, and return the bytes they copied.
  size_t gather_into(std::byte* flat, size_t length) {
    return walk(length, [flat](void* piece, size_t at, size_t size) { std::memcpy(flat + at, piece, size); });
  }
  size_t scatter_from(const std::byte* flat, size_t length) {
    return walk(length, [flat](void* piece, size_t at, size_t size) { std::memcpy(piece, flat + at, size); });
  }

 private:
  template <class Copy>
  size_t walk(size_t length, Copy copy) {
    size_t copied = 0;
    while (copied < length && !pieces_.empty()) {
      if (pieces_.size() > kPrefetchAhead) {
        prefetch_piece(pieces_[kPrefetchAhead].iov_base, pieces_[kPrefetchAhead].iov_len);
      }
      const iovec& piece = pieces_.front();
      const size_t size = std::min(piece.iov_len - offset_, length - copied);
      copy(static_cast<char*>(piece.iov_base) + offset_, copied, size);
      copied += size;
      offset_ += size;
      if (offset_ < piece.iov_len) break;
      pieces_ = pieces_.subspan(1);
      offset_ = 0;
    }
    return copied;
  }

  std::span<const iovec> pieces_;
  size_t offset_ = 0;
};

}  // namespace tensorferry::detail
