#include "paths/ucx/ucx_route.h"

namespace tensorferry::detail {
namespace {

class UcxRoute final : public Route {
 public:
  UcxRoute(std::shared_ptr<Requester> requester, UcxTransport transport)
      : requester_(std::move(requester)), transport_(std::move(transport)) {}

  std::string transport() const override { return transport_.name; }
  std::optional<std::string> slowness() const override {
    return transport_.is_slow ? std::optional(why_slow(transport_)) : std::nullopt;
  }

  void start(const JobRef& job) override { requester_->start(job); }

 private:
  std::shared_ptr<Requester> requester_;
  UcxTransport transport_;
};

}  // namespace

std::unique_ptr<Route> make_ucx_route(std::shared_ptr<Requester> requester, UcxTransport transport) {
  return std::make_unique<UcxRoute>(std::move(requester), std::move(transport));
}

std::string why_slow(const UcxTransport& transport) {
  return fmt::format("UCX found no RDMA or shared memory to the peer and chose {} (see UCX_TLS and UCX_NET_DEVICES)",
                     transport.name);
}

}  // namespace tensorferry::detail
