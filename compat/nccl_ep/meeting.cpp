#include "meeting.h"

#include <array>
#include <cstring>
#include <future>
#include <vector>

#include "status.h"
#include "tensorferry/error.h"

namespace tensorferry::nccl_ep {
namespace {

// What one rank gives to one all-gather: the next bytes of its entries.
struct Parcel {
  uint32_t used = 0;
  bool is_last = false;
  bool has_failed = false;
  std::array<char, 16378> bytes = {};
};

// These start an entry: the bytes of its key and of its value.
using Lengths = std::array<uint32_t, 2>;

}  // namespace

void Meeting::hold(const Communicator& communicator, const Device& device, const std::function<void()>& work) {
  entries_.clear();
  unsent_.clear();
  failure_.clear();
  std::future<void> outcome = std::async(std::launch::async, [&] {
    try {
      work();
    } catch (const std::exception& failure) {
      give_up(failure.what());
      throw;
    }
  });
  try {
    relay(communicator, device,
          [&] { return outcome.wait_for(std::chrono::milliseconds(1)) == std::future_status::ready; });
  } catch (const std::exception& failure) {
    give_up(failure.what());
    throw;
  }
  outcome.get();
  if (!failure_.empty()) throw Failure(ncclRemoteError, failure_);
}

void Meeting::relay(const Communicator& communicator, const Device& device, const std::function<bool()>& has_ended) {
  const Device::Scope scope(device);
  std::vector<Parcel> parcels(communicator.ranks());
  std::vector<std::string> received(parcels.size());
  const std::shared_ptr<void> on_device = device.allocate(parcels.size() * sizeof(Parcel));
  Parcel* mine_on_device = static_cast<Parcel*>(on_device.get()) + communicator.rank();
  for (bool all_have_ended = false; !all_have_ended;) {
    Parcel mine{.is_last = has_ended()};
    {
      const std::lock_guard lock(mutex_);
      mine.used = unsent_.copy(mine.bytes.data(), mine.bytes.size());
      mine.is_last &= unsent_.erase(0, mine.used).empty();
      mine.has_failed = !failure_.empty();
    }
    device.copy(mine_on_device, &mine, sizeof mine, stream_of_thread());
    communicator.all_gather(mine_on_device, on_device.get(), sizeof mine, stream_of_thread());
    // A copy to pageable memory that had to wait could hold up the other thread's calls to the driver.
    device.synchronize(stream_of_thread());
    device.copy(parcels.data(), on_device.get(), parcels.size() * sizeof mine, stream_of_thread());
    device.synchronize(stream_of_thread());

    all_have_ended = true;
    for (size_t rank = 0; rank < parcels.size(); ++rank) {
      const Parcel& parcel = parcels[rank];
      if (parcel.used > parcel.bytes.size()) refuse_usage("rank " + std::to_string(rank) + " made another call");
      if (parcel.has_failed) give_up("rank " + std::to_string(rank) + " failed; its log says why");
      if (rank != communicator.rank()) take_entries(received[rank].append(parcel.bytes.data(), parcel.used));
      all_have_ended &= parcel.is_last;
    }
  }
}

// Leaves the start of an entry whose rest is still to come.
void Meeting::take_entries(std::string& received) {
  const std::lock_guard lock(mutex_);
  for (Lengths lengths; received.size() >= sizeof lengths;) {
    std::memcpy(lengths.data(), received.data(), sizeof lengths);
    const size_t value_start = sizeof lengths + lengths[0];
    if (received.size() < value_start + lengths[1]) return;
    entries_[received.substr(sizeof lengths, lengths[0])] = received.substr(value_start, lengths[1]);
    received.erase(0, value_start + lengths[1]);
  }
}

void Meeting::give_up(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (failure_.empty()) failure_ = cause;
}

void Meeting::set(const std::string& key, const std::string& value) {
  const Lengths lengths{static_cast<uint32_t>(key.size()), static_cast<uint32_t>(value.size())};
  const std::lock_guard lock(mutex_);
  unsent_.append(reinterpret_cast<const char*>(lengths.data()), sizeof lengths).append(key).append(value);
  entries_[key] = value;
}

std::optional<std::string> Meeting::get(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw Error(ErrorCode::PeerLost, failure_);
  const auto entry = entries_.find(key);
  return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
}

// The other copies may keep the entry, since only the rank that it is meant for reads it.
void Meeting::remove(const std::string& key) {
  const std::lock_guard lock(mutex_);
  entries_.erase(key);
}

}  // namespace tensorferry::nccl_ep
