#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tensorferry::detail {

using Task = std::function<void()>;

// Starts a named thread that takes no signals, which belong to the application. Throws ErrorCode::System if it cannot.
std::thread start_thread(const char* name, Task body);

// Runs slow, blocking calls one after the other, away from the loop.
class SerialWorker {
 public:
  explicit SerialWorker(const char* name);
  ~SerialWorker() { stop(); }

  // After stop() the task runs on the calling thread.
  void post(Task task);

  // Waits for the task, and throws what it threw.
  void call(Task task);

  // Finishes the queued tasks first.
  void stop();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tensorferry::detail
