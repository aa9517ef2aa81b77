#pragma once

#include <cstddef>
#include <cstdint>

// How a device link gets the right to write into a peer's regions. The messages go on the agents' RDMA link. Each
// starts with its type and the id of the request.
//
//   writer            owner
//   Open    ->                  the address of the writer's endpoint, and the generations of the regions
//           <-  Answer          an outcome, and if it is good, the owner's endpoint and a key for each region
//           <-  Answer          unasked: the failure that has made the keys useless
//   Close   ->
namespace tensorferry::detail {

enum class WindowMessage : uint8_t { Open, Answer, Close };

inline constexpr size_t kMostWindowRegions = 256;               // In one request.
inline constexpr size_t kMostWindowRequests = 256;              // That are open on one link.
inline constexpr size_t kMostEndpointBytes = size_t{64} << 10;  // Of an address or a key.

}  // namespace tensorferry::detail
