#pragma once

#include <array>
#include <cstdint>
#include <functional>

// Runs a kernel's own source on the CPU: blocks one after the other, and the threads of a block as fibers that switch
// only where they wait. It shows a kernel's logic and many missing barriers, but nothing of memory ordering.
namespace fake_cuda {

inline constexpr unsigned kMostThreads = 320;

struct Index {
  unsigned x = 0;
  static constexpr unsigned y = 0, z = 0;
};

struct Size {
  unsigned x = 0;
  static constexpr unsigned y = 1, z = 1;
};

struct Position {
  Index thread, block;
  Size block_size, grid_size;
};

const Position& position();

// With `side_by_side`, the blocks take turns wherever their threads wait, which is slower.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel, bool side_by_side);

// One of the block's barriers, which opens when `threads` have come.
void come_to(unsigned barrier, unsigned threads, bool waits);
// Every lane of the warp gives a value, and gets those of all.
const std::array<uint64_t, 32>& share_in_warp(uint64_t value);
void let_others_run();
void allow_early_start();
void count_swap();
void count_vector_load();
void count_row_prefetch();

// Copies the argument of the named kernel and gives the body of its threads. Empty for an unknown name.
std::function<void()> bind_kernel(const char* name, const void* argument);

}  // namespace fake_cuda
