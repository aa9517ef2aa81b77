#pragma once

#include <string>
#include <string_view>

#include "base/crypto.h"
#include "base/wire.h"

namespace tensorferry::detail {

// The wrapping of bytes that applications carry between agents: a magic, a version, the fields, and the SHA-256 of
// all that.
struct Envelope {
  std::string_view magic;
  uint32_t version;
  const char* what;

  WireWriter begin() const { return std::move(WireWriter().put_raw(magic).put(version)); }
  static std::string finish(WireWriter& writer) { return writer.put(sha256(writer.bytes())).take(); }

  // Gives `parse` a reader of the fields. Every failure but a shortage becomes ErrorCode::BadMetadata.
  template <class Parse>
  auto open(std::string_view blob, Parse&& parse) const {
    try {
      WireReader reader(fields_of(blob));
      return parse(reader);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::System) throw;
      fail(ErrorCode::BadMetadata, "the {} of {} bytes is unusable: {}", what, blob.size(), error.what());
    }
  }

 private:
  std::string_view fields_of(std::string_view blob) const;
};

}  // namespace tensorferry::detail
