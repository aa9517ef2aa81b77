#include "base/crypto.h"

#include <gtest/gtest.h>
#include <pthread.h>

#include <climits>
#include <thread>
#include <vector>

namespace tensorferry::detail {
namespace {

// glibc's keys are small numbers, and one that was never created has no value.
std::vector<pthread_key_t> keys_with_values() {
  std::vector<pthread_key_t> keys;
  for (pthread_key_t key = 0; key < PTHREAD_KEYS_MAX; ++key) {
    if (pthread_getspecific(key) != nullptr) keys.push_back(key);
  }
  return keys;
}

// OpenSSL would free it under a lock when the thread ends, and a child that is forked then would wait for ever.
TEST(Crypto, LeavesNoStateWithAThread) {
  const Digest secret = sha256("secret");  // The first use in a process also sets a key, which has no destructor.
  std::thread([&secret] {
    const std::vector<pthread_key_t> before = keys_with_values();
    const Digest key = hmac_sha256(secret, "bytes");
    EXPECT_EQ(keys_with_values(), before);
    EXPECT_EQ(unseal(key, "context", seal(key, "context", "bytes")), "bytes");
    EXPECT_EQ(keys_with_values(), before);
  }).join();
}

}  // namespace
}  // namespace tensorferry::detail
