#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

#include "base/descriptor.h"

// Non-blocking stream sockets.
namespace tensorferry::detail {

struct Endpoint {
  std::string ip;  // Numeric, so that connecting never waits for DNS.
  uint16_t port = 0;

  bool is_loopback() const;
  std::string to_string() const;
};

// Turns an IP address, an interface name or a host name into a numeric address.
std::string resolve_bind_address(const std::string& text);
bool is_wildcard(const std::string& ip);

// The address of the interface with the default route, else of any that is up; empty if there is only loopback.
std::string outward_address();

// Fills in the port if it is 0.
UniqueFd listen_tcp(Endpoint& endpoint);
// The name is in the abstract namespace, so nothing is left on disk.
UniqueFd listen_unix(const std::string& name);

// Empty when nobody is waiting.
UniqueFd accept_connection(int listener);

// These only start the connection. Later failures show when the socket is read.
UniqueFd connect_tcp(const Endpoint& endpoint);
UniqueFd connect_unix(const std::string& name);

// Turns off Nagle's algorithm, and makes a cut link show as an error.
void tune_tcp(int socket);

// The PID, in our namespace, at the other end of a Unix socket; 0 if it has none there.
pid_t peer_pid(int socket);

// Whether a failure to connect shows that the agent has ended, so that trying again is pointless.
bool proves_peer_gone(const Error& error);

// Ends the connection even where a forked child holds a copy of the descriptor.
void hang_up(int socket);

// Throws the error that `number`, an errno of a socket call or 0 for the end of the stream, stands for.
[[noreturn]] void fail_connection(int number);

}  // namespace tensorferry::detail
