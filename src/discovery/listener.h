#pragma once

#include <list>

#include "discovery/listener_protocol.h"
#include "net/doorway.h"
#include "net/socket.h"

namespace tensorferry::detail {

// Swaps metadata with callers, and drops those that are wrong, garbled or silent. Lives in the loop.
class MetadataListener {
 public:
  // On the calling thread, so that a port in use fails there.
  static std::vector<TcpListener> open_sockets(const Config& config, uint16_t& port);

  MetadataListener(Loop& loop, const Log& log, const Config& config, std::vector<TcpListener> sockets,
                   ListenerSide::Serve serve);

 private:
  struct Caller {
    Caller(UniqueFd fd, ListenerSide dialogue)
        : socket(std::move(fd)), side(std::move(dialogue)), output(side.welcome()) {}

    UniqueFd socket;
    TimePoint came_at = Clock::now();
    ListenerSide side;
    std::string input;
    std::string output;
    size_t sent = 0;
    Loop::Subscription watch;
    Loop::Subscription timer;
  };

  bool make_room();
  void greet(UniqueFd socket);
  void on_event(std::list<Caller>::iterator caller);
  void drop(std::list<Caller>::iterator caller, const Error& reason);

  Loop& loop_;
  const Config& config_;
  ListenerSide::Serve serve_;
  std::list<Caller> callers_;
  std::list<Doorway> doorways_;
};

// Blocks, and tries again while nobody listens yet. Gives the body of the reply.
std::string ask_listener(const Config& config, const std::string& address, ListenerVerb verb, const std::string& body,
                         Seconds timeout);

}  // namespace tensorferry::detail
