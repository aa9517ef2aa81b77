#include "base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include "base/error.h"

namespace tensorferry::detail {

void fill_random(void* bytes, size_t length) { check_system(getentropy(bytes, length), "get random bytes"); }

Digest sha256(std::string_view bytes) {
  Digest digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    fail(ErrorCode::System, "OpenSSL cannot compute SHA-256");
  }
  return digest;
}

Digest hmac_sha256(const Secret& secret, std::string_view bytes) {
  Digest digest{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data(), nullptr) == nullptr) {
    fail(ErrorCode::System, "OpenSSL cannot compute HMAC-SHA-256");
  }
  return digest;
}

bool equal_in_constant_time(const Digest& a, const Digest& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace tensorferry::detail
