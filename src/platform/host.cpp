#include "platform/host.h"

#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <string>

#include "base/crypto.h"

namespace tensorferry::detail {
namespace {

std::array<uint8_t, 16> read_boot_id() {
  std::string text;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), text);
  std::array<uint8_t, 16> boot{};
  if (text.empty()) return random_value<decltype(boot)>();
  std::copy_n(sha256(text).begin(), boot.size(), boot.begin());
  return boot;
}

// Futex operations touch a word from inside the kernel, which answers EFAULT where this process would crash.
PageAccess probe_word(uint64_t address) {
  const uint64_t word = address & ~uint64_t{3};
  uint32_t unwatched = 0;
  constexpr int kAddNothing = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0x7ff);
  if (syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, 0, word, kAddNothing) >= 0 || errno != EFAULT) {
    return PageAccess::ReadWrite;
  }
  if (syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, &unwatched, 0) >= 0 || errno != EFAULT) {
    return PageAccess::ReadOnly;
  }
  return PageAccess::None;
}

}  // namespace

HostIdentity HostIdentity::current() {
  static const auto boot = read_boot_id();
  static const auto process = random_value<uint64_t>();
  struct stat status {};
  stat("/proc/thread-self/ns/net", &status);
  // Adding the PID makes a forked child differ from its parent.
  return {boot, status.st_ino, process + static_cast<uint64_t>(getpid())};
}

StartTime StartTime::now() {
  const auto nanoseconds = [](auto time) { return std::chrono::nanoseconds(time.time_since_epoch()).count(); };
  return {nanoseconds(std::chrono::steady_clock::now()), nanoseconds(std::chrono::system_clock::now())};
}

UniqueFd open_own_process() { return UniqueFd(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0))); }

bool ProcessHandle::has_exited() const {
  pollfd exited{pidfd_.get(), POLLIN, 0};
  return pidfd_ && ::poll(&exited, 1, 0) > 0;
}

void LifeSign::hold() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&robust_mutex_, &attributes);
  if (errno == 0) errno = pthread_mutex_lock(&robust_mutex_);
  if (errno != 0) fail(ErrorCode::System, "cannot create a robust mutex: {}", errno_text());
}

bool LifeSign::holder_ended() const {
  return (__atomic_load_n(&robust_mutex_.__data.__lock, __ATOMIC_SEQ_CST) & FUTEX_OWNER_DIED) != 0;
}

uint64_t fork_count() {
  static std::atomic<uint64_t> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

unsigned usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return static_cast<unsigned>(sysconf(_SC_NPROCESSORS_ONLN));
  return CPU_COUNT(&cores);
}

PageAccess probe_pages(uint64_t address, uint64_t length) {
  if (length == 0) return PageAccess::ReadWrite;
  const uint64_t first_page = address - address % static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  if (msync(reinterpret_cast<void*>(first_page), address + length - first_page, MS_ASYNC) != 0 && errno == ENOMEM) {
    return PageAccess::None;
  }
  return std::min(probe_word(address), probe_word(address + length - 1));
}

}  // namespace tensorferry::detail
