#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "providers.h"

namespace tensorferry::detail::libfabric {

// The bytes of RegisteredMemory::key.
struct Key {
  uint64_t key = 0;
  uint64_t base = 0;  // A read or write names an address minus this. It is 0 with FI_MR_VIRT_ADDR.
};

uint64_t random_word();

// One open device, and its registrations.
class Domain final : public Context, public std::enable_shared_from_this<Domain> {
 public:
  // The most operations that one endpoint has posted.
  static constexpr size_t kMostOneSided = 256;
  static constexpr size_t kMostBuffers = 32;  // In each direction.

  Domain(const Library& calls, Offer chosen, Access access);

  std::unique_ptr<Worker> make_worker(std::function<void(Arrival)> on_arrival) override;
  Registration register_memory(void* address, size_t length, bool vram) override;
  std::string why_no_vram() const override { return why_no_vram_; }
  bool has_device(std::string_view name) const override { return name == offer.device.name; }
  std::string origin() const override { return library.origin; }

  fid_fabric* fabric() const { return fabric_.get(); }
  fid_domain* handle() const { return domain_.get(); }
  const Lane& lane() const { return lane_; }
  // The largest message to send, with its header.
  size_t fragment_bytes() const;

  // It has its options, and is yet to be bound and enabled.
  Owned<fid_ep> open_endpoint() const;
  Owned<fid_cq> open_completion_queue(fi_wait_obj wait) const;
  Owned<fid_mr> register_range(void* address, size_t length, uint64_t access, bool vram) const;

  const Library& library;
  const Offer offer;
  // Set as the agent closes, if a worker had to close a connection that lingered. Reading any queue would be unsafe.
  bool is_retired = false;

 private:
  void examine_card();

  const bool writes_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Lane lane_;
  std::string why_no_vram_ = "libfabric runs without CUDA";
};

}  // namespace tensorferry::detail::libfabric
