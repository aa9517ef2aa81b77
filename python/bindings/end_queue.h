#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/descriptor.h"
#include "tensorferry/transfer.h"

namespace tensorferry::python {

// Lets an event loop await any number of transfers with one descriptor, and without a library thread ever needing
// the GIL.
class EndQueue {
 public:
  int descriptor() const { return shared_->event.get(); }

  void watch(const Transfer& transfer, uint64_t token) const {
    transfer.on_end([shared = shared_, token] {
      const std::lock_guard lock(shared->mutex);
      shared->tokens.push_back(token);
      shared->event.set();
    });
  }

  std::vector<uint64_t> take() const {
    const std::lock_guard lock(shared_->mutex);
    shared_->event.clear();
    return std::exchange(shared_->tokens, {});
  }

 private:
  struct Shared {
    std::mutex mutex;
    detail::EventFd event;
    std::vector<uint64_t> tokens;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace tensorferry::python
