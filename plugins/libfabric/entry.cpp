#include <algorithm>

#include "domain.h"

namespace tensorferry::detail::libfabric {
namespace {

MaybeError list_devices(const Options& options, std::vector<Device>& devices) {
  return error_from([&] {
    for (const Offer& offer : find_offers(load_library(options.library), options)) devices.push_back(offer.device);
  });
}

MaybeError open_device(const Options& options, const Device& device, std::shared_ptr<Context>& context) {
  return error_from([&] {
    const Library& library = load_library(options.library);
    std::vector<Offer> offers = find_offers(library, options);
    const auto found = std::ranges::find(offers, device.name, [](const Offer& each) { return each.device.name; });
    if (found == offers.end())
      fail({ErrorCode::NoPath, Reason::LibfabricFailed}, "libfabric no longer lists {}", device.name);
    context = std::make_shared<Domain>(library, std::move(*found), options.access);
  });
}

MaybeError find_installation(const std::string& library, Installation& found, std::vector<std::string>& providers) {
  return error_from([&] {
    found = installation_of(library);
    ignore_error(
        [&] { providers = providers_of_datagrams(load_library(library)); });  // A copy that is refused has none.
  });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Plugin tensorferry_libfabric_open_2{list_devices, open_device,
                                                                                    find_installation};

}  // namespace tensorferry::detail::libfabric
