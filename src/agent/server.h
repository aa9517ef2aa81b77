#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "agent/metadata.h"
#include "paths/common/host_link.h"

namespace tensorferry::detail {

// An agent's listening sockets and the links that peers have opened to it.
class Server {
 public:
  Server(const Services& services, Inbox& inbox) : services_(services), inbox_(inbox) {}

  // Opens the sockets on the calling thread, so that a port in use fails there, and fills in the endpoints.
  void listen(const Config& config, Contact& self);

  // In the loop.
  void release_revoked_regions();
  void close();

  // From any thread: the name of a living peer that is copying to or from the region on its own.
  std::optional<std::string> who_pins(const RegionInfo& region);

 private:
  using LostHandler = std::function<void(const Error&)>;
  using Opener = std::function<void(const std::shared_ptr<Responder>&, LostHandler)>;

  void admit_host_link(MessageSocket& socket, Message greeting);
  void admit_tcp_link(MessageSocket& socket, const Message& greeting);
  void admit(const Greeting& greeting, const Opener& open);
  void forget_departed_guests();

  const Services& services_;
  Inbox& inbox_;
  std::list<Acceptor> acceptors_;
  std::unordered_map<const Responder*, std::shared_ptr<Responder>> responders_;

  std::mutex guests_mutex_;
  std::vector<std::shared_ptr<Guest>> guests_;
};

}  // namespace tensorferry::detail
