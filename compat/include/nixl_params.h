#pragma once

#include <chrono>
#include <cstdint>

#include "nixl_types.h"

inline namespace tensorferry_nixl {

// All other settings come from the TENSORFERRY_* variables.
struct nixlAgentConfig {
  nixlAgentConfig() noexcept : nixlAgentConfig(false) {}
  explicit nixlAgentConfig(bool progress_thread, bool listener = false, uint16_t port = default_comm_port,
                           nixl_thread_sync_t sync = nixl_thread_sync_t::NIXL_THREAD_SYNC_DEFAULT,
                           unsigned /*workers*/ = 1, uint64_t progress_delay = 0, uint64_t listener_delay = 100000,
                           bool telemetry = false,
                           std::chrono::microseconds fetch_timeout = std::chrono::seconds(5)) noexcept
      : useListenThread(listener),
        listenPort(port),
        etcdWatchTimeout(fetch_timeout),
        useProgThread(progress_thread),
        syncMode(sync),
        captureTelemetry(telemetry),
        pthrDelay(progress_delay),
        lthrDelay(listener_delay) {}

  bool useListenThread;
  uint16_t listenPort;
  std::chrono::microseconds etcdWatchTimeout;  // How long fetchRemoteMD() tries.

  // Without effect: an agent always makes progress, is thread-safe and keeps each transfer's figures.
  bool useProgThread;
  nixl_thread_sync_t syncMode;
  bool captureTelemetry;
  uint64_t pthrDelay;
  uint64_t lthrDelay;
};

}  // namespace tensorferry_nixl
