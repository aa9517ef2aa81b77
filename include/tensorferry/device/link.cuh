// A kernel's side of a DeviceLink: put, signal and wait. It needs C++17.
//
// A window's operations are stores where it is mapped. Otherwise they are requests in a queue, which a host thread
// posts as RDMA writes. Either way:
//
//   - A signal or addition becomes visible after the puts to the same peer that were complete when it was called.
//   - Operations on the same bytes take effect in their order. Others may land in any order.
//   - No call traps, and none waits for longer than the link's timeout.
#pragma once

#include <chrono>
#include <cstddef>

#include "layout.h"

namespace tensorferry::device {

// DeviceLink::check() gives the cause of each of the last three.
enum class Status : uint8_t { Ok, InProgress, BadArgument, Timeout, Failed };

// The threads that make a call together, all with the same arguments. A warp has all of its 32.
enum class Scope : uint8_t { Thread, Warp, Block };

// A point in a link's operations, for one window's peer.
struct Mark {
  uint64_t tickets = 0;
  uint32_t owner = 0;
};

namespace internal {

struct alignas(16) Vector {
  uint64_t low, high;
};

// Volatile accesses are relaxed and of system scope, so a fence before or after one makes a release or an acquire.
__device__ inline uint64_t load(const uint64_t& word) { return static_cast<const volatile uint64_t&>(word); }

template <class Word>
__device__ void store(Word& word, Word value) {
  static_cast<volatile Word&>(word) = value;
}

__device__ inline unsigned long long* as_atomic(void* word) { return static_cast<unsigned long long*>(word); }

__device__ inline uint64_t now_ns() {
#ifdef __CUDA_ARCH__
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

template <Scope kScope>
struct Threads {
  __device__ static unsigned size() {
    return kScope == Scope::Thread ? 1 : kScope == Scope::Warp ? 32 : blockDim.x * blockDim.y * blockDim.z;
  }
  __device__ static unsigned index() {
    return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % size();
  }
  __device__ static void sync() {
    if constexpr (kScope == Scope::Warp) __syncwarp();
    if constexpr (kScope == Scope::Block) __syncthreads();
  }
  __device__ static bool any(bool holds) {
    if constexpr (kScope == Scope::Warp) return __ballot_sync(~0U, holds) != 0;
    if constexpr (kScope == Scope::Block) return __syncthreads_or(holds) != 0;
    return holds;
  }
};

__device__ inline Status report(Link& link, layout::Fault fault, Status status) {
  if (link.version == layout::kVersion) store(link.doorbell->faults[fault], uint64_t{1});
  return status;
}

// Null unless the bytes lie in the window.
__device__ inline const layout::Window* find(const Link& link, size_t window, size_t offset, size_t bytes) {
  if (link.version != layout::kVersion || window >= link.window_count) return nullptr;
  const layout::Window& found = link.windows[window];
  return offset <= found.length && bytes <= found.length - offset ? &found : nullptr;
}

__device__ inline bool await_place(Link& link, uint64_t ticket) {
  if (ticket < load(link.known_taken) + layout::kQueueLength) return true;
  for (const uint64_t began = now_ns(); load(link.is_blocked) == 0 && now_ns() - began <= link.timeout_ns;) {
    const uint64_t taken = load(link.doorbell->taken);
    if (ticket < taken + layout::kQueueLength) {
      __threadfence_system();
      store(link.known_taken, taken);
      return true;
    }
    __nanosleep(200);
  }
  return false;
}

__device__ inline void request(Link& link, layout::Operation operation, size_t window, uint64_t offset,
                               uint64_t operand, uint64_t length) {
  const uint64_t ticket = atomicAdd(as_atomic(&link.tickets), 1);
  if (!await_place(link, ticket)) {
    store(link.is_blocked, uint64_t{1});
    report(link, layout::kQueueFull, Status::Failed);
    return;
  }
  layout::Request& place = link.doorbell->requests[ticket % layout::kQueueLength];
  place.operand = operand;
  place.offset = offset;
  place.length = length;
  place.window = static_cast<uint16_t>(window);
  place.operation = operation;
  __threadfence_system();  // It also publishes a put's source to the NIC.
  store(place.stamp, static_cast<uint32_t>(ticket + 1));
}

template <Scope kScope, class Unit>
__device__ void copy(void* destination, const void* source, size_t bytes) {
  for (size_t i = Threads<kScope>::index(); i < bytes / sizeof(Unit); i += Threads<kScope>::size())
    static_cast<Unit*>(destination)[i] = static_cast<const Unit*>(source)[i];
}

template <Scope kScope>
__device__ Status finish(const Link& link, const layout::Window& window) {
  Threads<kScope>::sync();
  const bool is_blocked = window.mapped == nullptr && load(link.is_blocked) != 0;
  return Threads<kScope>::any(is_blocked) ? Status::Failed : Status::Ok;
}

template <Scope kScope>
__device__ Status change_word(Link& link, layout::Operation operation, size_t window, size_t offset, uint64_t value) {
  const layout::Window* found = find(link, window, offset, sizeof value);
  if (found == nullptr || (found->address + offset) % sizeof value != 0)
    return report(link, layout::kBadArgument, Status::BadArgument);
  Threads<kScope>::sync();
  const bool is_first = Threads<kScope>::index() == 0;
  if (is_first && found->mapped == nullptr) {
    request(link, operation, window, offset, value, 0);
  } else if (is_first) {
    auto* word = reinterpret_cast<uint64_t*>(found->mapped + offset);
    __threadfence_system();
    operation == layout::Operation::Add ? void(atomicAdd_system(as_atomic(word), value)) : store(*word, value);
  }
  return finish<kScope>(link, *found);
}

}  // namespace internal

// Where the window lies in this GPU's address space. Null if it is reached over the network, is empty or does not
// exist.
__device__ inline void* mapped_address(const Link& link, size_t window) {
  const layout::Window* found = internal::find(link, window, 0, 0);
  return found != nullptr ? found->mapped : nullptr;
}

// Copies bytes of the agent's registered memory into a window. Ok means that they are on their way. The source must
// stay as it is until flush() or poll() gives Ok, or the peer has answered a later signal.
template <Scope kScope = Scope::Thread>
__device__ Status put(Link& link, size_t window, size_t offset, const void* source, size_t bytes) {
  const layout::Window* found = internal::find(link, window, offset, bytes);
  if (found == nullptr) return internal::report(link, layout::kBadArgument, Status::BadArgument);
  const auto from = reinterpret_cast<uint64_t>(source);
  internal::Threads<kScope>::sync();
  if (found->mapped == nullptr) {
    if (internal::Threads<kScope>::index() == 0 && bytes > 0)
      internal::request(link, layout::Operation::Put, window, offset, from, bytes);
  } else if ((from | (found->address + offset) | bytes) % sizeof(internal::Vector) == 0) {
    internal::copy<kScope, internal::Vector>(found->mapped + offset, source, bytes);
  } else {
    internal::copy<kScope, unsigned char>(found->mapped + offset, source, bytes);
  }
  return internal::finish<kScope>(link, *found);
}

// Stores a value into an aligned 64-bit word of a window. Of several in quick succession the peer may see only the
// last.
template <Scope kScope = Scope::Thread>
__device__ Status signal(Link& link, size_t window, size_t offset, uint64_t value) {
  return internal::change_word<kScope>(link, layout::Operation::Signal, window, offset, value);
}

// Adds a value to such a word, once for the whole scope.
template <Scope kScope = Scope::Thread>
__device__ Status add(Link& link, size_t window, size_t offset, uint64_t value) {
  return internal::change_word<kScope>(link, layout::Operation::Add, window, offset, value);
}

// The calls from here on are for one thread.

// Marks the operations so far. An unknown window gives a mark that poll() refuses.
__device__ inline Mark mark(const Link& link, size_t window) {
  const layout::Window* found = internal::find(link, window, 0, 0);
  if (found == nullptr) return {0, ~0U};
  return {found->mapped == nullptr ? internal::load(link.tickets) : 0, found->owner};
}

// Ok once all operations before the mark are visible at the window's peer. It does not wait.
__device__ inline Status poll(Link& link, Mark mark) {
  if (mark.owner > layout::kMostWindows) return internal::report(link, layout::kBadArgument, Status::BadArgument);
  const layout::Owner& owner = link.doorbell->owners[mark.owner];
  const bool is_taken = internal::load(link.doorbell->taken) >= mark.tickets;
  __threadfence_system();
  const bool has_failed = internal::load(owner.has_failed) != 0;
  if (mark.tickets == 0) return has_failed ? Status::Failed : Status::Ok;
  if (is_taken && internal::load(owner.oldest_pending) >= mark.tickets) return Status::Ok;
  return has_failed || (!is_taken && internal::load(link.is_blocked) != 0) ? Status::Failed : Status::InProgress;
}

// Waits until the operations so far are visible at the window's peer.
__device__ inline Status flush(Link& link, size_t window) {
  const Mark point = mark(link, window);
  for (const uint64_t began = internal::now_ns(); internal::now_ns() - began <= link.timeout_ns; __nanosleep(200)) {
    if (const Status status = poll(link, point); status != Status::InProgress) return status;
  }
  return internal::report(link, layout::kWaitTimedOut, Status::Timeout);
}

// Waits until a word of this GPU's own memory, which the window's peer signals or adds to, is at least `value`. This
// thread then sees the puts before that signal, and so do others after a barrier. It fails soon after the peer has.
__device__ inline Status wait(Link& link, size_t window, const uint64_t* word, uint64_t value) {
  constexpr unsigned kReadsPerLook = 256;  // The rest is slower to read than the word.
  const layout::Window* found = internal::find(link, window, 0, 0);
  if (found == nullptr || reinterpret_cast<uint64_t>(word) % sizeof value != 0)
    return internal::report(link, layout::kBadArgument, Status::BadArgument);
  Status status = Status::InProgress;
  for (const uint64_t began = internal::now_ns();;) {
    for (unsigned reads = 0; reads < kReadsPerLook; ++reads, __nanosleep(20)) {
      if (internal::load(*word) < value) continue;
      __threadfence_system();
      return Status::Ok;
    }
    // Only now, since the peer may have signalled just before it left.
    if (status == Status::Failed) return status;
    if (status == Status::Timeout) return internal::report(link, layout::kWaitTimedOut, status);
    if (internal::now_ns() - began > link.timeout_ns) status = Status::Timeout;
    if (internal::load(link.doorbell->owners[found->owner].has_failed) != 0) status = Status::Failed;
  }
}

}  // namespace tensorferry::device
