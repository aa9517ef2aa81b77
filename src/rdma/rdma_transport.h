#pragma once

#include "rdma/context.h"
#include "rdma/window_server.h"
#include "transports/transport.h"

namespace tensorferry::detail {

// The request protocol over an RDMA library, with payloads by one-sided reads.
class RdmaTransport : public Transport {
 public:
  RdmaTransport(const Services& services, const Contact& self, const RdmaLibrary& library);

  Verdict judge(Path path, const Contact& peer) const override;
  void connect(Dial& dial) override;
  void accept(IncomingLink link) override;
  void revoke(const RegionInfo& region) override;
  void close() override;

 private:
  const Services& services_;
  const Contact& self_;
  const RdmaLibrary& library_;
  const std::shared_ptr<RdmaContext> context_;
  const std::shared_ptr<WindowServer> windows_;
};

}  // namespace tensorferry::detail
