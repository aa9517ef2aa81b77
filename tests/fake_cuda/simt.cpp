#include "simt.h"

#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

// swapcontext makes a system call, which would take most of the time.
extern "C" void fake_cuda_switch(void** leaving, void* entering);
#ifdef __x86_64__
constexpr size_t kWordsBelowReturnAddress = 6;
asm(".pushsection .text\n"
    "fake_cuda_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
    ".popsection\n");
#elif defined(__aarch64__)
constexpr size_t kWordsBelowReturnAddress = 20;
asm(".pushsection .text\n"
    ".balign 4\n"
    "fake_cuda_switch:\n"
    "str x30, [sp, -16]!; str x29, [sp, -16]!\n"
    "stp x19, x20, [sp, -16]!; stp x21, x22, [sp, -16]!; stp x23, x24, [sp, -16]!\n"
    "stp x25, x26, [sp, -16]!; stp x27, x28, [sp, -16]!\n"
    "stp d8, d9, [sp, -16]!; stp d10, d11, [sp, -16]!; stp d12, d13, [sp, -16]!; stp d14, d15, [sp, -16]!\n"
    "mov x2, sp; str x2, [x0]; mov sp, x1\n"
    "ldp d14, d15, [sp], 16; ldp d12, d13, [sp], 16; ldp d10, d11, [sp], 16; ldp d8, d9, [sp], 16\n"
    "ldp x27, x28, [sp], 16; ldp x25, x26, [sp], 16\n"
    "ldp x23, x24, [sp], 16; ldp x21, x22, [sp], 16; ldp x19, x20, [sp], 16\n"
    "ldr x29, [sp], 16; ldr x30, [sp], 16; ret\n"
    ".popsection\n");
#else
constexpr size_t kWordsBelowReturnAddress = 0;
void fake_cuda_switch(void** /*leaving*/, void* /*entering*/) { std::abort(); }
#endif

namespace fake_cuda {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackWords = 4096;

struct Barrier {
  unsigned waiting = 0;
  unsigned openings = 0;
};

struct Fiber {
  alignas(16) std::array<void*, kStackWords> stack;
  void* top;
  const Barrier* barrier;
  unsigned openings;
  bool ended;
};

struct Warp {
  Barrier barrier;
  std::array<std::array<uint64_t, kWarp>, 2> values;
};

struct Block {
  Position position;
  const std::function<void()>* kernel;
  void* scheduler;
  bool polled;
  unsigned launches = 0;
  std::array<Barrier, 16> barriers;
  std::array<Warp, kMostThreads / kWarp> warps;
  std::array<Fiber, kMostThreads> fibers;

  Fiber& running() { return fibers[position.thread.x]; }
  void leave() { fake_cuda_switch(&running().top, scheduler); }

  void meet(Barrier& meeting, unsigned threads, bool waits = true) {
    if (++meeting.waiting == threads) {
      meeting = {0, meeting.openings + 1};
      return;
    }
    if (!waits) return;
    running().barrier = &meeting;
    running().openings = meeting.openings;
    leave();
  }
};

thread_local Block* block = nullptr;

void enter_fiber() {
  (*block->kernel)();
  block->running().ended = true;
  block->leave();
}

// Lets the blocks of a grid, each on a thread of its own, run one at a time and in a fixed order.
class Turns {
 public:
  explicit Turns(unsigned blocks) : wakes_(blocks) {
    for (unsigned i = 0; i < blocks; ++i) queue_.push_back(i);
  }

  void await(unsigned own) {
    std::unique_lock lock(mutex_);
    wakes_[own].wait(lock, [&] { return queue_.front() == own; });
  }

  void pass(bool has_ended) {
    const std::lock_guard lock(mutex_);
    if (!has_ended) queue_.push_back(queue_.front());
    queue_.pop_front();
    if (!queue_.empty()) wakes_[queue_.front()].notify_one();
  }

 private:
  std::mutex mutex_;
  std::deque<std::condition_variable> wakes_;
  std::deque<unsigned> queue_;
};

void run_block(bool backwards, Turns* turns = nullptr) {
  const unsigned threads = block->position.block_size.x;
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = block->fibers[i];
    fiber.stack[kStackWords - 2] = reinterpret_cast<void*>(enter_fiber);
    fiber.top = &fiber.stack[kStackWords - 2 - kWordsBelowReturnAddress];
    fiber.barrier = nullptr;
    fiber.ended = false;
  }
  for (unsigned alive = threads; alive > 0;) {
    bool any_ran = block->polled = false;
    for (unsigned i = 0; i < threads; ++i) {
      block->position.thread.x = backwards ? threads - 1 - i : i;
      Fiber& fiber = block->running();
      if (fiber.ended || (fiber.barrier != nullptr && fiber.barrier->openings == fiber.openings)) continue;
      fiber.barrier = nullptr;
      fake_cuda_switch(&block->scheduler, fiber.top);
      alive -= fiber.ended ? 1 : 0;
      any_ran = true;
    }
    if (!any_ran) {
      static_cast<void>(std::fputs("fake CUDA: some threads skipped a barrier or a shuffle\n", stderr));
      std::abort();
    }
    if (block->polled) std::this_thread::sleep_for(std::chrono::microseconds(50));
    if (turns == nullptr) continue;
    turns->pass(alive == 0);
    if (alive > 0) turns->await(block->position.block.x);
  }
}

void use_own_block(const std::function<void()>& kernel) {
  thread_local const auto storage = std::make_unique_for_overwrite<Block>();
  block = storage.get();
  block->kernel = &kernel;
}

// A block's shared memory is thread_local, so each needs a thread.
void run_side_by_side(unsigned blocks, unsigned threads, const std::function<void()>& kernel, bool backwards) {
  Turns turns(blocks);
  std::vector<std::jthread> runners;
  for (unsigned i = 0; i < blocks; ++i) {
    runners.emplace_back([&, i] {
      use_own_block(kernel);
      block->position = {{}, {i}, {threads}, {blocks}};
      turns.await(i);
      run_block(backwards, &turns);
    });
  }
}

}  // namespace

const Position& position() { return block->position; }

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel, bool side_by_side) {
  use_own_block(kernel);
  // Blocks and threads run in either order, so that the kernel can rely on neither.
  const unsigned order = block->launches++ % 5;
  if (side_by_side) return run_side_by_side(blocks, threads, kernel, order < 2);
  for (unsigned i = 0; i < blocks; ++i) {
    block->position = {{}, {order % 2 == 0 ? i : blocks - 1 - i}, {threads}, {blocks}};
    run_block(order < 2);
  }
}

void come_to(unsigned barrier, unsigned threads, bool waits) {
  block->meet(block->barriers.at(barrier), threads, waits);
}

const std::array<uint64_t, kWarp>& share_in_warp(uint64_t value) {
  Warp& warp = block->warps[block->position.thread.x / kWarp];
  auto& values = warp.values[warp.barrier.openings % 2];
  values[block->position.thread.x % kWarp] = value;
  block->meet(warp.barrier, kWarp);
  return values;
}

void let_others_run() {
  block->polled = true;
  block->leave();
}

}  // namespace fake_cuda
