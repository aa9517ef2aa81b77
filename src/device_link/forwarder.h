#pragma once

#include <deque>
#include <list>

#include "device_link/link_status.h"
#include "rdma/write_queue.h"

namespace tensorferry::detail {

// Takes kernels' requests from the doorbell's queue, posts them to their peers, and tells the kernels what is visible.
// Lives in the NIC's loop.
class Forwarder final : public Pollable {
 public:
  // A peer fails if none of its writes become visible for `patience`.
  Forwarder(const Services& services, WriteNic& nic, LinkStatus& status, Seconds patience)
      : services_(services), nic_(nic), status_(status), patience_(patience) {}

  // Gives the address of its endpoint. The second call follows the owner's grant.
  std::string add_owner(uint32_t owner, std::shared_ptr<WriteQueue> queue);
  void connect(uint32_t owner, const std::string& address);
  void add_window(size_t number, const device::layout::Window& window, const std::string& key);

  Activity poll(TimePoint now) override;

  bool is_drained() const { return pending_ == 0 && !has_request(); }
  bool has_lost_requests() const;
  void close();

 private:
  struct Owner {
    std::shared_ptr<WriteQueue> queue;
    std::map<std::string, uint32_t> targets = {};  // By key.
    std::deque<uint64_t> tickets = {};             // Of the queue's operations that are not visible yet.
    uint64_t finished = 0;                         // How many came before those.
    uint64_t first_lost = device::layout::kNoTicket;
    TimePoint progressed_at = {};
  };

  struct NetworkWindow {
    device::layout::Window window;
    uint32_t target;
  };

  // A region that puts have read from.
  struct Source {
    RegionRef region;
    RegionUses uses = {};
    BackingRef backing = {};  // Of VRAM.
    rdma::Registration registration = {};
  };

  bool has_request() const;
  void take(const device::layout::Request& request, TimePoint now);
  void queue(const device::layout::Request& request, const NetworkWindow& found, WriteQueue& queue);
  WriteQueue::Source source_at(uint64_t address, uint64_t length);
  void advance(uint32_t number, Owner& owner, TimePoint now);

  const Services& services_;
  WriteNic& nic_;
  LinkStatus& status_;
  const Seconds patience_;
  std::map<uint32_t, Owner> owners_;
  std::map<size_t, NetworkWindow> windows_;
  std::list<std::shared_ptr<Source>> sources_;
  uint64_t taken_ = 0;
  size_t pending_ = 0;
  bool is_closed_ = false;
};

}  // namespace tensorferry::detail
