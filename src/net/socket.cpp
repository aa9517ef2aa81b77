#include "net/socket.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <sstream>

#include "base/log.h"
#include "base/text.h"

namespace tensorferry::detail {
namespace {

class NobodyListening : public Error {
 public:
  using Error::Error;
};

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const std::string& host, uint16_t port, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  if (const int result = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); result != 0) {
    fail(ErrorCode::InvalidArgument, "{} is no IP address, interface or known host: {}", quote(host),
         gai_strerror(result));
  }
  return {found, freeaddrinfo};
}

std::string numeric_host(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

using InterfaceList = std::unique_ptr<ifaddrs, decltype(&freeifaddrs)>;

InterfaceList list_interfaces() {
  ifaddrs* first = nullptr;
  return {getifaddrs(&first) == 0 ? first : nullptr, freeifaddrs};
}

// IPv4 if there is one. An empty name takes any interface but loopback.
std::string interface_address(const std::string& name) {
  const InterfaceList interfaces = list_interfaces();
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = interfaces.get(); entry != nullptr; entry = entry->ifa_next) {
      const bool wanted =
          name.empty() ? (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP : name == entry->ifa_name;
      if (!wanted || entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      std::string address = numeric_host(entry->ifa_addr);
      if (!address.starts_with("fe80:")) return address;
    }
  }
  return {};
}

std::string default_route_interface() {
  std::ifstream routes("/proc/thread-self/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string name;
    std::string destination;
    if (std::istringstream(line) >> name >> destination && destination == "00000000") return name;
  }
  return {};
}

UniqueFd open_socket(int family) {
  return UniqueFd(check_system(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket"));
}

void set_option(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

struct UnixAddress {
  explicit UnixAddress(const std::string& name)
      : size(offsetof(sockaddr_un, sun_path) + 1 +
             name.copy(address.sun_path + (name.starts_with('/') ? 0 : 1), sizeof address.sun_path - 1)) {}
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t size;
};

}  // namespace

bool Endpoint::is_loopback() const { return ip.starts_with("127.") || ip.starts_with("::ffff:127.") || ip == "::1"; }

std::string Endpoint::to_string() const {
  return ip.find(':') == std::string::npos ? fmt::format("{}:{}", ip, port) : fmt::format("[{}]:{}", ip, port);
}

std::optional<Endpoint> parse_endpoint(std::string_view text) {
  const size_t colon = text.rfind(':');
  Endpoint endpoint;
  if (colon == std::string_view::npos || !parse_number(text.substr(colon + 1), endpoint.port)) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  endpoint.ip = host;
  return host.empty() || endpoint.port == 0 ? std::nullopt : std::optional(endpoint);
}

std::string resolve_bind_address(const std::string& text) {
  std::string address = interface_address(text);
  return address.empty() ? numeric_host(look_up(text, 0, 0)->ai_addr) : address;
}

std::string address_to_bind(const std::string& text) {
  if (!text.empty()) return resolve_bind_address(text);
  return outward_address().find(':') == std::string::npos ? "0.0.0.0" : "::";
}

bool is_wildcard(const std::string& ip) { return ip == "0.0.0.0" || ip == "::"; }

std::string outward_address() { return interface_address(default_route_interface()); }

UniqueFd listen_tcp(Endpoint& endpoint) {
  const AddressList address = look_up(endpoint.ip, endpoint.port, AI_NUMERICHOST);
  UniqueFd listener = open_socket(address->ai_family);
  set_option(listener.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address->ai_family == AF_INET6) set_option(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    const std::string cause = errno_text();
    fail(ErrorCode::System, "cannot listen on {}: {}", endpoint.to_string(), cause);
  }
  sockaddr_in6 bound{};  // The port lies at the same offset in both families.
  socklen_t size = sizeof bound;
  check_system(getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size), "read the listening port");
  endpoint.port = ntohs(bound.sin6_port);
  return listener;
}

UniqueFd listen_unix(const std::string& name) {
  UniqueFd listener = open_socket(AF_UNIX);
  const UnixAddress address(name);
  check_system(bind(listener.get(), address.get(), address.size), "bind a Unix socket");
  check_system(listen(listener.get(), SOMAXCONN), "listen on a Unix socket");
  return listener;
}

UniqueFd accept_connection(int listener) {
  for (;;) {
    const int fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && errno == EAGAIN) return {};
    if (fd >= 0 || errno != ECONNABORTED) return UniqueFd(check_system(fd, "accept a connection"));
  }
}

UniqueFd connect_tcp(const Endpoint& endpoint) {
  const AddressList address = look_up(endpoint.ip, endpoint.port, AI_NUMERICHOST);
  UniqueFd socket = open_socket(address->ai_family);
  tune_tcp(socket.get());
  if (connect(socket.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS) fail_connection(errno);
  return socket;
}

UniqueFd connect_unix(const std::string& name) {
  UniqueFd socket = open_socket(AF_UNIX);
  const UnixAddress address(name);
  if (connect(socket.get(), address.get(), address.size) != 0) fail_connection(errno);
  return socket;
}

void tune_tcp(int socket, Seconds patience) {
  const int sixth = static_cast<int>(std::clamp(patience.count() / 6, 1.0, 600.0));
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 2 * sixth);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, sixth);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, patience.count() < 6 ? 2 : 4);
}

bool is_cut_off(int socket, Seconds patience) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return (info.tcpi_retransmits > 1 || info.tcpi_probes > 1) &&
         std::chrono::milliseconds(info.tcpi_last_ack_recv) > patience;
}

void discard_unsent(int socket) {
  const linger at_once{1, 0};
  setsockopt(socket, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

std::string interface_with(const std::string& ip) {
  const InterfaceList interfaces = list_interfaces();
  for (const ifaddrs* entry = interfaces.get(); entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6))
      continue;
    if (numeric_host(entry->ifa_addr) == ip) return entry->ifa_name;
  }
  return {};
}

std::string peer_address(int socket) {
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  return getpeername(socket, generic, &size) == 0 ? numeric_host(generic) : std::string();
}

pid_t peer_pid(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials.pid;
}

bool proves_peer_gone(const Error& error) {
  return error.code() == ErrorCode::Stale || dynamic_cast<const NobodyListening*>(&error) != nullptr;
}

void hang_up(int socket) { shutdown(socket, SHUT_RDWR); }

void fail_connection(int number) {
  if (number == ECONNREFUSED) throw NobodyListening(ErrorCode::PeerLost, "the peer is gone (connection refused)");
  if (number == 0) fail(ErrorCode::PeerLost, "the peer exited or closed the connection");
  fail(ErrorCode::PeerLost, "the connection failed: {}", errno_text(number));
}

}  // namespace tensorferry::detail
