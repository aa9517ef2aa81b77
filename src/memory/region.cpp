#include "memory/region.h"

#include <algorithm>

#include "base/error.h"

namespace tensorferry {

Run Region::blocks(uint64_t block_length) const {
  if (block_length == 0 || length % block_length != 0) {
    detail::fail(ErrorCode::InvalidArgument, "a region of {} bytes cannot be cut into blocks of {}", length,
                 block_length);
  }
  return {address, block_length, block_length, length / block_length};
}

std::shared_ptr<std::byte> allocate_shared_memory(size_t length) {
  const auto memory = detail::SharedMemory::create(std::max<size_t>(length, 1));
  return {memory, memory->data()};
}

namespace detail {

const char* to_string(MemoryType type) { return type == MemoryType::Vram ? "VRAM" : "DRAM"; }

std::string RegionInfo::to_string() const {
  if (is_lease) return "memory of a lease";
  return fmt::format("region of {} bytes of {} at {:#x}", length, detail::to_string(place.type), address);
}

Error lease_ended() { return {ErrorCode::Stale, "the lease has ended"}; }

RegionUses::~RegionUses() {
  for (const RegionRef& region : regions_) --region->users;
}

void RegionUses::add(const RegionRef& region) {
  regions_.push_back(region);
  ++region->users;  // Before the check: deregistration sets the flag and then reads this count.
  if (region->revoked && region->is_lease) throw lease_ended();
  if (region->revoked) fail(ErrorCode::Stale, "the {} was deregistered", region->to_string());
}

std::shared_ptr<RegionUses> RegionUses::of(std::span<const RegionRef> regions) {
  auto uses = std::make_shared<RegionUses>();
  for (const RegionRef& region : regions) uses->add(region);
  return uses;
}

bool RegionUses::any_revoked() const {
  return std::any_of(regions_.begin(), regions_.end(), [](const RegionRef& region) { return region->revoked.load(); });
}

RegionRef RegionUses::holding(const iovec& span) const {
  const auto found = std::find_if(regions_.begin(), regions_.end(), [&](const RegionRef& region) {
    return region->holds(reinterpret_cast<uint64_t>(span.iov_base), span.iov_len);
  });
  return found == regions_.end() ? nullptr : *found;
}

}  // namespace detail
}  // namespace tensorferry
