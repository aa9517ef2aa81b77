#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "moe/links/host_heartbeat.h"
#include "platform/shared_memory.h"

namespace tensorferry::detail::moe {

// How a rank sees that a peer on a mapped or network link is alive.
struct PeerLiveness {
  UniqueFd socket;  // Hangs up when the peer lets go of the link, even in the last step of the handshake.
  // The PeerMonitor::file() of a peer on this host. It shows a death or an exec at once, whereas a process with much
  // memory takes seconds to close its sockets.
  std::shared_ptr<SharedMemory> status;
  // Without `status`, each of the host's heartbeats is a byte on the socket.
  uint64_t heartbeats_received = 0;
};

// A thread that tells the phases, through Report::peer_status, whether each such peer's process
// has ended, and its host's heartbeat. It makes no CUDA call, which could queue behind the very phase that waits.
class PeerMonitor {
 public:
  PeerMonitor(Report& report, const HostHeartbeat& heartbeat);
  ~PeerMonitor() { stop(); }

  // For the peers to give to open_status().
  int file() const { return own_status_->fd(); }
  static std::shared_ptr<SharedMemory> open_status(const UniqueFd& file);

  // Replaces what is known of the peer. An empty `liveness` ends the watch.
  void watch(uint32_t peer, PeerLiveness liveness);

 private:
  void work();
  void publish_peer_status();
  void send_heartbeat();
  void stop();

  Report& report_;
  const HostHeartbeat& heartbeat_;
  const std::shared_ptr<SharedMemory> own_status_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<PeerLiveness, kMaxRanks> peers_;
  bool has_started_ = false;
  MaybeError failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tensorferry::detail::moe
