#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <utility>

#include "base/error.h"

namespace tensorferry::detail {

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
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
