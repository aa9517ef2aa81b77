#pragma once

#include <functional>

#include "base/loop.h"

namespace tensorferry::detail {

// A listening socket that hands over each new connection. Lives in the loop.
class Doorway {
 public:
  // For connections that have yet to prove themselves.
  static constexpr auto kPatience = 5s;
  static constexpr auto kPatienceInCrowd = 1s;
  static constexpr size_t kMostCallers = 512;

  // While `make_room` says no, callers wait in the kernel's queue, where they take no descriptor.
  Doorway(Loop& loop, const Log& log, UniqueFd listener, std::function<bool()> make_room,
          std::function<void(UniqueFd)> on_caller);
  ~Doorway();

  void log_drop(const Error& reason);

 private:
  void accept_all();

  Loop& loop_;
  const Log& log_;
  UniqueFd listener_;
  std::function<bool()> make_room_;
  std::function<void(UniqueFd)> on_caller_;
  bool is_failing_ = false;
  TimePoint counted_since_;
  unsigned warnings_ = 0;
  Loop::Subscription watch_;
  Loop::Subscription retry_;
};

}  // namespace tensorferry::detail
