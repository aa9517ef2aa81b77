#pragma once

#include <functional>

#include "base/loop.h"

namespace tensorferry::detail {

// A listening socket that hands over each new connection. Lives in the loop.
class Doorway {
 public:
  // For connections that have yet to prove themselves.
  static constexpr auto kPatience = 5s;
  static constexpr size_t kMostCallers = 512;

  Doorway(Loop& loop, const Log& log, UniqueFd listener, std::function<void(UniqueFd)> on_caller);
  ~Doorway();

  void log_drop(const Error& reason);

 private:
  void accept_all();

  Loop& loop_;
  const Log& log_;
  UniqueFd listener_;
  std::function<void(UniqueFd)> on_caller_;
  TimePoint counted_since_;
  unsigned warnings_ = 0;
  Loop::Subscription watch_;
  Loop::Subscription retry_;
};

}  // namespace tensorferry::detail
