#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "communicator.h"
#include "device.h"
#include "tensorferry/moe/store.h"

namespace tensorferry::nccl_ep {

// The store through which ranks connect. Each rank has a copy, and all-gathers carry its changes to the others, so the
// ranks need no port and no address of each other.
class Meeting final : public moe::Store {
 public:
  // Runs `work`, which may use the store, and returns when all ranks have run theirs. It throws on all if one throws.
  // The work gets another thread, because a rank must join each all-gather whatever its work is waiting for.
  void hold(const Communicator& communicator, const Device& device, const std::function<void()>& work);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  void remove(const std::string& key) override;

 private:
  void relay(const Communicator& communicator, const Device& device, const std::function<bool()>& has_ended);
  void take_entries(std::string& received);
  void give_up(const std::string& cause);

  std::mutex mutex_;
  std::map<std::string, std::string> entries_;
  std::string unsent_;
  std::string failure_;  // Once it is set, get() throws, so that no work waits for a rank that has given up.
};

}  // namespace tensorferry::nccl_ep
