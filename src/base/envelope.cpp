#include "base/envelope.h"

#include <algorithm>

namespace tensorferry::detail {

std::string_view Envelope::fields_of(std::string_view blob) const {
  if (!blob.starts_with(magic))
    fail(ErrorCode::BadMetadata, "it does not come from a TensorFerry agent as its {}", what);
  WireReader front(blob.substr(magic.size()));
  if (const auto found = front.get<uint32_t>(); found != version) {
    fail(ErrorCode::BadMetadata, "it has format version {}, and this release reads version {}", found, version);
  }
  const std::string_view fields = front.get_raw(front.remaining() - std::min(front.remaining(), sizeof(Digest)));
  if (front.remaining() != sizeof(Digest) ||
      front.get<Digest>() != sha256(blob.substr(0, blob.size() - sizeof(Digest)))) {
    fail(ErrorCode::BadMetadata, "it is damaged or cut short (the checksum does not match)");
  }
  return fields;
}

}  // namespace tensorferry::detail
