#pragma once

#include <memory>
#include <optional>

#include "discovery/etcd_directory.h"
#include "discovery/listener.h"
#include "tensorferry/agent.h"

namespace tensorferry::detail {

class AgentCore;
class PeerState;

// Joins an agent to its metadata listener and to etcd. Thread-safe once start() has returned.
class Discovery {
 public:
  explicit Discovery(AgentCore& core) : core_(core) {}

  void start();
  void close();

  std::optional<uint16_t> listener_port() const { return port_; }
  void publish(const std::string& blob, const DiscoveryOptions& where);
  void withdraw(const DiscoveryOptions& where);
  std::shared_ptr<PeerState> fetch(const std::string& name, const DiscoveryOptions& where);
  void stop_following(const std::string& name);

 private:
  EtcdDirectory& etcd();
  std::string serve(ListenerVerb verb, std::string_view body);
  std::shared_ptr<PeerState> add(const std::string& expected_name, std::string_view blob);

  AgentCore& core_;
  std::optional<uint16_t> port_;
  std::optional<MetadataListener> listener_;  // In the loop.
  std::optional<EtcdDirectory> etcd_;
};

}  // namespace tensorferry::detail
