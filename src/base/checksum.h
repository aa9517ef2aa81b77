#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tensorferry::detail {

// CRC-32C, as in iSCSI.
uint32_t crc32c(const void* bytes, size_t length);
inline uint32_t crc32c(std::string_view bytes) { return crc32c(bytes.data(), bytes.size()); }

}  // namespace tensorferry::detail
