#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

#include "base/descriptor.h"
#include "tensorferry/config.h"

// Non-blocking stream sockets.
namespace tensorferry::detail {

struct Endpoint {
  std::string ip;  // Numeric, so that connecting never waits for DNS.
  uint16_t port = 0;

  bool is_loopback() const;
  std::string to_string() const;
};

// "host:port", with an IPv6 address in brackets. The host is not resolved.
std::optional<Endpoint> parse_endpoint(std::string_view text);

// Turns an IP address, an interface name or a host name into a numeric address.
std::string resolve_bind_address(const std::string& text);
// The same, but empty text gives the wildcard of the outward address's family.
std::string address_to_bind(const std::string& text);
bool is_wildcard(const std::string& ip);

// The address of the interface with the default route, else of any that is up; empty if there is only loopback.
std::string outward_address();

// Fills in the port if it is 0.
UniqueFd listen_tcp(Endpoint& endpoint);
// A name that starts with a slash is a file. Others are in the abstract namespace, so nothing is left on disk.
UniqueFd listen_unix(const std::string& name);

// Empty when nobody is waiting.
UniqueFd accept_connection(int listener);

// These only start the connection. Later failures show when the socket is read.
UniqueFd connect_tcp(const Endpoint& endpoint);
UniqueFd connect_unix(const std::string& name);

// Turns off Nagle's algorithm, and makes a cut show as an error on an idle link after about `patience`.
void tune_tcp(int socket, Seconds patience = Seconds(30));

// Whether the peer's host has acknowledged nothing for `patience` although it was asked to. A frozen peer's host does.
bool is_cut_off(int socket, Seconds patience);

// Makes closing the socket throw away what it has not delivered, instead of delivering it some time later.
void discard_unsent(int socket);

// The interface that has this numeric address; empty if none has.
std::string interface_with(const std::string& ip);

// The PID, in our namespace, at the other end of a Unix socket; 0 if it has none there.
pid_t peer_pid(int socket);

// The numeric address at the other end of a TCP socket; empty if it has gone.
std::string peer_address(int socket);

// Whether a failure to connect shows that the agent has ended, so that trying again is pointless.
bool proves_peer_gone(const Error& error);

// Ends the connection even where a forked child holds a copy of the descriptor.
void hang_up(int socket);

// Throws the error that `number`, an errno of a socket call or 0 for the end of the stream, stands for.
[[noreturn]] void fail_connection(int number);

}  // namespace tensorferry::detail
