#pragma once

#include <array>
#include <cstdint>

#include "tensorferry/config.h"

namespace tensorferry::detail {

inline constexpr std::array kPathsFastestFirst{Path::Local, Path::CudaIpc, Path::Shm, Path::Ucx, Path::Tcp};
inline constexpr std::array kStoragePaths{Path::File, Path::Gds, Path::S3};

struct PathSet {
  uint32_t bits = 0;

  bool contains(Path path) const { return (bits >> static_cast<unsigned>(path) & 1U) != 0; }
  void add(Path path) { bits |= 1U << static_cast<unsigned>(path); }
};

// Of the paths to peers.
PathSet allowed_paths(const Config& config);
// A list that names no storage path leaves them all allowed.
PathSet allowed_storage_paths(const Config& config);

// Checks fields that were assigned directly instead of through Config::set.
void validate(const Config& config);

}  // namespace tensorferry::detail
