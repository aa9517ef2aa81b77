// Compiled only when libcrypto is linked in.
#include <openssl/crypto.h>

namespace {

// The host's openssl.cnf is written for the host's OpenSSL, and may demand providers that this copy lacks. Nor may
// this copy clean up at exit, when an agent's threads can still be running.
__attribute__((constructor)) void start_private_openssl() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
}

}  // namespace
