#pragma once

// A small allocation that fails halfway through a step of the loop would leave a transfer that never ends, and one in a
// destructor would abort. So the library's own allocations fall back on a reserve, which lets running work finish.
// The application's allocations are not affected.
namespace tensorferry::detail {

// For the calls that start new work. Refills the reserve, and throws ErrorCode::System if it cannot.
void require_memory_reserve();

}  // namespace tensorferry::detail
