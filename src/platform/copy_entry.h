#pragma once

#include <cstdint>

// What the host and the copy kernel agree on.
namespace tensorferry::detail {

inline constexpr unsigned kCopyKernelThreads = 1024;
inline constexpr uint32_t kMaxCopyEntryBytes = 1U << 15;

// The kernel reads entries over PCIe, so they are kept to 16 bytes: the top byte of each address carries half of
// the length.
struct alignas(16) CopyEntry {
  static constexpr unsigned kAddressBits = 56;
  static constexpr uint64_t kAddressMask = (uint64_t{1} << kAddressBits) - 1;

  uint64_t destination_and_low_length;
  uint64_t source_and_high_length;

  static constexpr CopyEntry make(uint64_t destination, uint64_t source, uint64_t length) {
    return {destination | length << kAddressBits, source | length >> 8 << kAddressBits};
  }
  constexpr uint64_t destination() const { return destination_and_low_length & kAddressMask; }
  constexpr uint64_t source() const { return source_and_high_length & kAddressMask; }
  constexpr uint32_t length() const {
    return static_cast<uint32_t>(destination_and_low_length >> kAddressBits | source_and_high_length >> kAddressBits
                                                                                                            << 8);
  }
};

// Turns 32-bit offsets into addresses.
struct AddressScale {
  uint64_t base = 0;
  unsigned unit = 0;  // As a power of two.

  constexpr uint64_t address(uint32_t offset) const { return base + (uint64_t{offset} << unit); }
};

// Half the size, for lists whose pieces all have one length.
struct alignas(8) NarrowCopyEntry {
  uint32_t destination;
  uint32_t source;
};

// Makes each entry of a list stand for `cells` pieces of its length, in rows of `columns`.
struct CopyGrid {
  struct Steps {
    uint32_t column = 0;
    uint32_t row = 0;
  };

  uint32_t cells = 1;
  uint32_t columns = 1;
  Steps destination = {};
  Steps source = {};

  constexpr uint32_t offset(uint32_t cell, Steps steps) const {
    return cell % columns * steps.column + cell / columns * steps.row;
  }
};

// The kernel's argument.
struct CopyList {
  const void* entries = nullptr;  // In pinned memory.
  uint32_t count = 0;             // Of pieces: entries times cells.
  uint32_t mean_length = 0;
  bool narrow = false;
  AddressScale destinations = {};  // For narrow entries.
  AddressScale sources = {};
  CopyGrid grid = {};

  constexpr CopyEntry operator[](uint32_t index) const {
    if (grid.cells == 1) return stored(index);
    const CopyEntry first = stored(index / grid.cells);
    const uint32_t cell = index % grid.cells;
    return {first.destination_and_low_length + grid.offset(cell, grid.destination),
            first.source_and_high_length + grid.offset(cell, grid.source)};
  }

  constexpr CopyEntry stored(uint32_t index) const {
    if (!narrow) return static_cast<const CopyEntry*>(entries)[index];
    const NarrowCopyEntry entry = static_cast<const NarrowCopyEntry*>(entries)[index];
    return CopyEntry::make(destinations.address(entry.destination), sources.address(entry.source), mean_length);
  }
};

}  // namespace tensorferry::detail
