#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <utility>

#include "base/error.h"
#include "base/fork.h"

namespace tensorferry::detail {

// A forked child closes it at once, and there it is empty. So that no fork slips between the two, make a socket and
// its UniqueFd under a ForkDelay.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd), forks_(fork_count()) { close_in_children(fd_, true); }
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), forks_(other.forks_) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(forks_, other.forks_);
    return *this;
  }
  ~UniqueFd() {
    if (get() < 0) return;
    const ForkDelay delay;
    close_in_children(fd_, false);
    ::close(fd_);
  }

  int get() const { return forks_ == fork_count() || forks_ == kEveryChild ? fd_ : -1; }
  explicit operator bool() const { return get() >= 0; }

  // For the file behind memory that a child inherits too.
  void keep_in_children() {
    close_in_children(fd_, false);
    forks_ = kEveryChild;
  }

 private:
  static constexpr uint32_t kEveryChild = UINT32_MAX;

  int fd_ = -1;
  uint32_t forks_ = 0;
};

// A flag that poll() can wait for.
class EventFd {
 public:
  EventFd() : fd_(check_system(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event descriptor")) {}

  int get() const { return fd_.get(); }
  void set() const { eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(fd_.get(), &count);
  }

 private:
  UniqueFd fd_;
};

}  // namespace tensorferry::detail
