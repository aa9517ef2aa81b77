#include "platform/host.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/crypto.h"

namespace tensorferry::detail {
namespace {

// Where /proc is hidden, no other process counts as being on this host.
std::array<uint8_t, 16> read_boot_id() {
  std::array<uint8_t, 16> boot{};
  const UniqueFd file(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  if (!file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) check_system(-1, "identify this host");
  std::array<char, 36> text{};
  if (read(file.get(), text.data(), text.size()) <= 0) return random_value<decltype(boot)>();
  std::copy_n(sha256({text.data(), text.size()}).begin(), boot.size(), boot.begin());
  return boot;
}

struct ProcessIdentity {
  std::array<uint8_t, 16> boot = read_boot_id();
  uint64_t process = random_value<uint64_t>();
};

struct ProgramPipe {
  ProgramPipe() {
    const ForkDelay delay;
    std::array<int, 2> ends{};
    check_system(pipe2(ends.data(), O_CLOEXEC), "create a pipe");
    read_end = UniqueFd(ends[0]);
    write_end = UniqueFd(ends[1]);
  }

  UniqueFd read_end;
  UniqueFd write_end;
};

bool polls_ready(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return ::poll(&watched, 1, 0) > 0;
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

// mremap() answers EFAULT for a range that is not within one mapping, before it finds that the range cannot grow in
// place over the main stack. Reading /proc/self/maps instead would take a millisecond in a process with a model.
bool spans_mappings(uint64_t begin, uint64_t end) {
  const uint64_t within_stack = getauxval(AT_RANDOM);
  return within_stack > end && syscall(SYS_mremap, begin, end - begin, within_stack - begin, 0) < 0 && errno == EFAULT;
}

// All pages of one mapping have the same protection, and those past the end of a mapped file come last.
PageAccess probe_mappings(uint64_t begin, uint64_t end, uint64_t page) {
  // A device's mapping cannot grow at all, so there even one page gives EFAULT.
  if (end - begin <= 2 * page || !spans_mappings(begin, end) || spans_mappings(begin, begin + page)) {
    return std::min(probe_word(begin), probe_word(end - 1));
  }
  const uint64_t middle = begin + (end - begin) / page / 2 * page;
  return std::min(probe_mappings(begin, middle, page), probe_mappings(middle, end, page));
}

}  // namespace

HostIdentity HostIdentity::current() {
  const ProcessIdentity& own = per_process<ProcessIdentity>();
  struct stat status {};
  stat("/proc/thread-self/ns/net", &status);
  // The PID is for a child of a bare clone(), which runs no fork handler.
  return {own.boot, status.st_ino, own.process + static_cast<uint64_t>(getpid())};
}

StartTime StartTime::now() {
  const auto nanoseconds = [](auto time) { return std::chrono::nanoseconds(time.time_since_epoch()).count(); };
  return {nanoseconds(std::chrono::steady_clock::now()), nanoseconds(std::chrono::system_clock::now())};
}

UniqueFd open_own_process() {
  UniqueFd process(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  if (!process && (errno == EMFILE || errno == ENFILE)) check_system(-1, "open a handle of this process");
  return process;
}

bool ProcessHandle::has_exited() const { return polls_ready(pidfd_.get()); }

UniqueFd open_own_program() {
  const int read_end = per_process<ProgramPipe>().read_end.get();
  return UniqueFd(check_system(fcntl(read_end, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
}

bool has_hung_up(const UniqueFd& pipe) { return polls_ready(pipe.get()); }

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

void wait_for_change(const std::atomic<uint32_t>& word, uint32_t seen, std::chrono::nanoseconds longest) {
  const timespec timeout{longest.count() / std::nano::den, longest.count() % std::nano::den};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

void wake_waiter(const std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0); }

unsigned usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return static_cast<unsigned>(sysconf(_SC_NPROCESSORS_ONLN));
  return CPU_COUNT(&cores);
}

PageAccess probe_pages(uint64_t address, uint64_t length) {
  if (length == 0) return PageAccess::ReadWrite;
  const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const uint64_t begin = address / page * page;
  const uint64_t end = (address + length + page - 1) / page * page;
  if (msync(reinterpret_cast<void*>(begin), end - begin, MS_ASYNC) != 0 && errno == ENOMEM) return PageAccess::None;
  return probe_mappings(begin, end, page);
}

}  // namespace tensorferry::detail
