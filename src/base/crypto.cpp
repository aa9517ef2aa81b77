#include "base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "base/fork.h"
#include "base/limits.h"

namespace tensorferry::detail {
namespace {

// Sealed bytes are a random vector, the tag and the cipher text.
constexpr size_t kVectorBytes = 12;
constexpr size_t kTagBytes = 16;

// Around each use of OpenSSL, whose locks a forked child would inherit, and whose clean-up at exit would free what
// other threads are still using.
class UsingOpenSsl {
 public:
  UsingOpenSsl() {
    // OpenSSL sets an algorithm up at its first use, and does not try again if memory ran out meanwhile.
    void* volatile room = std::malloc(kMiB);
    if (room == nullptr) throw Error(*kOutOfMemory);
    std::free(room);
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  }
  UsingOpenSsl(const UsingOpenSsl&) = delete;
  UsingOpenSsl& operator=(const UsingOpenSsl&) = delete;
  // Otherwise OpenSSL frees the thread's state when the thread ends, and takes a lock then that no fork waits for.
  ~UsingOpenSsl() { OPENSSL_thread_stop(); }

 private:
  ForkDelay delay_;
};

const unsigned char* raw(std::string_view bytes) { return reinterpret_cast<const unsigned char*>(bytes.data()); }

bool run_cipher(bool sealing, const Secret& key, std::string_view vector, std::string_view context,
                std::string_view input, char* output, char* tag) {
  const UsingOpenSsl scope;
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owner(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* cipher = owner.get();
  auto* out = reinterpret_cast<unsigned char*>(output);
  int length = 0;
  return cipher != nullptr &&
         EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), nullptr, key.data(), raw(vector), sealing ? 1 : 0) == 1 &&
         EVP_CipherUpdate(cipher, nullptr, &length, raw(context), static_cast<int>(context.size())) == 1 &&
         EVP_CipherUpdate(cipher, out, &length, raw(input), static_cast<int>(input.size())) == 1 &&
         (sealing || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, kTagBytes, tag) == 1) &&
         EVP_CipherFinal_ex(cipher, out, &length) == 1 &&
         (!sealing || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, kTagBytes, tag) == 1);
}

}  // namespace

void fill_random(void* bytes, size_t length) { check_system(getentropy(bytes, length), "get random bytes"); }

Digest sha256(std::string_view bytes) {
  const UsingOpenSsl scope;
  Digest digest{};
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    fail(ErrorCode::System, "OpenSSL cannot compute SHA-256");
  }
  return digest;
}

Digest hmac_sha256(std::span<const uint8_t> secret, std::string_view bytes) {
  const UsingOpenSsl scope;
  Digest digest{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()), raw(bytes), bytes.size(), digest.data(),
           nullptr) == nullptr) {
    fail(ErrorCode::System, "OpenSSL cannot compute HMAC-SHA-256");
  }
  return digest;
}

Md5::Md5() {
  const UsingOpenSsl scope;
  state_.reset(EVP_MD_CTX_new(), [](EVP_MD_CTX* state) {
    const ForkDelay delay;
    EVP_MD_CTX_free(state);
  });
  if (!state_ || EVP_DigestInit_ex(static_cast<EVP_MD_CTX*>(state_.get()), EVP_md5(), nullptr) != 1)
    fail(ErrorCode::System, "OpenSSL cannot compute MD5, which a FIPS policy forbids");
}

void Md5::add(std::string_view bytes) {
  EVP_DigestUpdate(static_cast<EVP_MD_CTX*>(state_.get()), bytes.data(), bytes.size());
}

std::string Md5::finish() {
  std::string digest(16, '\0');
  EVP_DigestFinal_ex(static_cast<EVP_MD_CTX*>(state_.get()), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return digest;
}

std::string in_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), raw(bytes), static_cast<int>(bytes.size()));
  return text;
}

bool equal_in_constant_time(const Digest& a, const Digest& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

std::string seal(const Secret& key, std::string_view context, std::string_view bytes) {
  std::string sealed(kVectorBytes + kTagBytes + bytes.size(), '\0');
  fill_random(sealed.data(), kVectorBytes);
  if (!run_cipher(true, key, sealed, context, bytes, &sealed[kVectorBytes + kTagBytes], &sealed[kVectorBytes])) {
    fail(ErrorCode::System, "OpenSSL cannot encrypt with AES-GCM");
  }
  return sealed;
}

std::string unseal(const Secret& key, std::string_view context, std::string_view sealed) {
  if (sealed.size() < kVectorBytes + kTagBytes) fail(ErrorCode::Refused, "the encrypted bytes are cut short");
  std::string tag(sealed.substr(kVectorBytes, kTagBytes));
  const std::string_view text = sealed.substr(kVectorBytes + kTagBytes);
  std::string bytes(text.size(), '\0');
  if (!run_cipher(false, key, sealed, context, text, bytes.data(), tag.data())) {
    fail(ErrorCode::Refused, "the bytes were encrypted with another token, or are damaged");
  }
  return bytes;
}

}  // namespace tensorferry::detail
