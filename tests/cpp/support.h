#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "tensorferry/tensorferry.h"

namespace tensorferry::test {

using Bytes = std::vector<uint8_t>;

inline constexpr Seconds kPatience{60};

inline Config config_for(std::vector<Path> paths) {
  Config config;
  config.paths = std::move(paths);
  config.bind = "127.0.0.1";
  config.log = LogLevel::Error;
  config.ucx_library = Config::from_environment().ucx_library;
  return config;
}

// Never zero, so that a byte that was not written shows.
inline Bytes noise(unsigned seed, size_t length) {
  std::minstd_rand random(seed + 1);
  Bytes bytes(length);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() >> 8 | 1);
  return bytes;
}

template <class Action>
std::optional<ErrorCode> error_of(Action action) {
  try {
    action();
    return std::nullopt;
  } catch (const Error& error) {
    return error.code();
  }
}

inline testing::AssertionResult succeeds_or_fails_with(std::initializer_list<ErrorCode> codes,
                                                       const Transfer& transfer) {
  try {
    transfer.wait();
  } catch (const Error& error) {
    if (std::count(codes.begin(), codes.end(), error.code()) == 0) return testing::AssertionFailure() << error.what();
  }
  return testing::AssertionSuccess();
}

template <class Owner>
PieceList blocks_of(const Owner& owner, const Region& region, uint64_t block_length) {
  return owner.prepare(std::vector{region.blocks(block_length)});
}

inline std::vector<int32_t> shuffled(size_t count, unsigned seed) {
  std::vector<int32_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  std::shuffle(indices.begin(), indices.end(), std::minstd_rand(seed + 1));
  return indices;
}

inline std::string path_name(const testing::TestParamInfo<Path>& info) { return std::string(to_string(info.param)); }

}  // namespace tensorferry::test
