#pragma once

#include <list>
#include <string>
#include <vector>

#include "net/message_socket.h"
#include "tensorferry/config.h"

namespace tensorferry::detail::moe {

// Makes the TCP connection by which two ranks that share no Unix socket see that the other is alive. One end listens,
// and the other dials all of its addresses. It never waits.
class LivenessDial {
 public:
  // The dialer sends `greeting` and the listener `reply`. Only the two ranks know them.
  LivenessDial(std::string greeting, std::string reply) : greeting_(std::move(greeting)), reply_(std::move(reply)) {}

  // Gives what the other end passes to dial().
  std::string listen(const Config& config);
  void dial(std::string_view endpoints);

  // Empty until the connection is made.
  UniqueFd poll();
  std::string what_is_missing() const;

 private:
  struct Attempt {
    MessageSocket socket;
    bool has_greeted = false;
  };

  // True once the other end has proven itself.
  bool advance(Attempt& attempt) const;

  std::string greeting_;
  std::string reply_;
  std::vector<UniqueFd> listeners_;
  std::list<Attempt> attempts_;
  std::string addresses_;  // The listener's.
};

}  // namespace tensorferry::detail::moe
