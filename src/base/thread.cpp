#include "base/thread.h"

#include <pthread.h>

#include <csignal>
#include <future>

namespace tensorferry::detail {
namespace {

class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    // Faults stay deliverable, or the application's crash reporter would never see one.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) sigdelset(&all, fault);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

std::thread start_thread(const char* name, Task body) {
  const SignalsBlocked inherited;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

SerialWorker::SerialWorker(const char* name) : thread_(start_thread(name, [this] { work(); })) {}

void SerialWorker::post(Task task) {
  std::unique_lock lock(mutex_);
  if (stopping_) {
    lock.unlock();
    task();
    return;
  }
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void SerialWorker::call(Task task) {
  const auto packaged = std::make_shared<std::packaged_task<void()>>(std::move(task));
  auto finished = packaged->get_future();
  post([packaged] { (*packaged)(); });
  finished.get();
}

void SerialWorker::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void SerialWorker::work() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace tensorferry::detail
