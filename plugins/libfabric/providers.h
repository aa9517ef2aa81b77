// Chooses among libfabric's providers.
#pragma once

#include "library.h"

namespace tensorferry::detail::libfabric {

enum class Provider : uint8_t { Efa, Tcp, SharedMemory };

using Info = std::unique_ptr<fi_info, void (*)(fi_info*)>;

// What a provider offers on one device.
struct Offer {
  Provider provider;
  std::string protocol;  // Such as "efa-direct". Both ends of a rail need the same.
  Device device;
  Info info;
};

// Those of the best provider that FI_PROVIDER allows, one for each device. Throws if there is none.
std::vector<Offer> find_offers(const Library& library, const Options& options);

std::vector<std::string> providers_of_datagrams(const Library& library);

}  // namespace tensorferry::detail::libfabric
