#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "status.h"

namespace tensorferry::nixl {

// Runs calls in the background, in order for each place, so that a dead one holds up no other.
class Errands {
 public:
  struct Errand {
    std::string what;
    std::function<void()> call;
    bool is_idempotent = false;  // Dropped if the same one is last in line already.
    bool holds_up_exit = false;  // For a few seconds, if the program ends without destroying its agent.
  };

  explicit Errands(const Reporter& reporter) : reporter_(reporter) {}
  // Gives the waiting calls a few seconds, since programs withdraw their metadata just before they end.
  ~Errands();

  void add(const std::string& place, Errand errand);
  // Tells a long call to give up.
  bool is_closing() const { return is_closing_; }
  bool is_inherited() const { return getpid() != process_; }

 private:
  using Lines = std::map<std::string, std::deque<Errand>>;
  void work();

  const Reporter& reporter_;
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  Lines lines_;
  std::deque<Lines::iterator> unattended_;
  size_t waiting_ = 0;
  std::atomic<bool> is_closing_ = false;
  bool is_closed_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensorferry::nixl
