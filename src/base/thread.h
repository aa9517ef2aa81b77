#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tensorferry::detail {

using Task = std::function<void()>;

// A library that was loaded at run time gets a thread's thread-local storage at its first use, a first exception
// included, and glibc ends the process if there is no memory for it then. This is that first use.
void claim_thread_storage();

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
