#pragma once

#include <netdb.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// IP addresses: those that users name, and those at which other hosts may reach this one.
namespace tensorferry::detail {

inline constexpr size_t kMaxAdvertisedAddresses = 32;

// Throws ErrorCode::System if this errno tells of a lack of descriptors or memory. What a shortage hides must not be
// taken for absent, since an agent advertises its addresses for good.
void require_no_shortage(int number, const char* action);

struct Endpoint {
  std::string ip;  // Numeric, so that connecting never waits for DNS.
  uint16_t port = 0;

  bool is_loopback() const;
  std::string to_string() const;
  bool operator==(const Endpoint&) const = default;
};

// "host:port", with an IPv6 address in brackets. The host is not resolved.
std::optional<Endpoint> parse_endpoint(std::string_view text);

// Turns an IP address, an interface name or a host name into numeric addresses, of which there is at least one.
std::vector<std::string> resolve_addresses(const std::string& text);
// The first of those.
std::string resolve_bind_address(const std::string& text);
// The same, but empty text gives the wildcard of all families.
std::string address_to_bind(const std::string& text);
bool is_wildcard(const std::string& ip);

// The addresses of this host that others may reach, likeliest first. `wildcard` says of which families.
std::vector<std::string> outward_addresses(const std::string& wildcard);
// For whoever can name only one: IPv4 if there is any, and empty if there is only loopback.
std::string outward_address();

// What the setting `advertise` names. Those without a port get `port`.
std::vector<Endpoint> resolve_advertised(std::string_view list, uint16_t port);

struct InterfaceAddress {
  std::string interface;
  std::string ip;
  unsigned flags = 0;
};

// IPv4 first. Those of IPv6 that hold only on their link are left out.
std::vector<InterfaceAddress> interface_addresses();
// The interface that has this numeric address; empty if none has.
std::string interface_with(const std::string& ip);

// To and from the forms of the socket calls.
using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;
AddressList look_up(const std::string& host, uint16_t port, int flags);
std::string numeric_host(const sockaddr* address);

}  // namespace tensorferry::detail
