#pragma once

#include <array>
#include <cstdint>

#include "tensorferry/config.h"

namespace tensorferry::detail {

inline constexpr std::array kPathsFastestFirst{Path::Local, Path::CudaIpc, Path::Shm, Path::Ucx, Path::Tcp};

struct PathSet {
  uint32_t bits = 0;

  bool contains(Path path) const { return (bits >> static_cast<unsigned>(path) & 1U) != 0; }
  void add(Path path) { bits |= 1U << static_cast<unsigned>(path); }
};

PathSet allowed_paths(const Config& config);

// Checks fields that were assigned directly instead of through Config::set.
void validate(const Config& config);

}  // namespace tensorferry::detail
