#pragma once

#include <rdma/fabric.h>

#include <array>
#include <csignal>
#include <memory>
#include <string>

#include "transports/libfabric/plugin.h"

namespace tensorferry::detail::libfabric {

using namespace rdma;  // NOLINT(google-build-using-namespace): the interface that this plugin implements.

// libfabric reads only those fields of our structures that this version had, and older headers have them all. From it
// on, EFA uses the card's RDMA by default.
inline constexpr uint32_t kApiVersion = FI_VERSION(1, 18);

// Options of an endpoint that older headers lack. Their numbers are part of the ABI.
inline constexpr int kCudaApiPermitted = 10;
inline constexpr int kSharedMemoryPermitted = 11;
inline constexpr int kEfaEmulatedRead = -(0xefa << 16) + 1;
inline constexpr int kEfaEmulatedWrite = kEfaEmulatedRead + 1;

#define TENSORFERRY_LIBFABRIC_CALLS(CALL) \
  CALL(fi_dupinfo)                        \
  CALL(fi_fabric)                         \
  CALL(fi_freeinfo)                       \
  CALL(fi_getinfo)                        \
  CALL(fi_strerror)

// The entry points, which are looked up at run time. All other calls go through the tables in libfabric's objects.
struct Library {
#define TENSORFERRY_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TENSORFERRY_LIBFABRIC_CALLS(TENSORFERRY_DECLARE)
#undef TENSORFERRY_DECLARE

  uint32_t version = 0;
  std::string origin;

  // Throws "libfabric cannot <action>: <cause>" for a negative result.
  void check(ssize_t result, const char* action, Reason reason = Reason::LibfabricFailed) const;
  // For an operation that has failed with this positive code.
  Error loss_of_peer(int code, std::string_view details = {}) const;
};

// The first success holds for the whole process. `wanted` is a file, a folder or empty.
const Library& load_library(const std::string& wanted);

// What load_library() finds, also where it then refuses it.
Installation installation_of(const std::string& wanted);

// Undoes the signal handlers that libfabric installs during its lifetime. No setting turns those of shm off.
class SignalGuard {
 public:
  SignalGuard();
  SignalGuard(const SignalGuard&) = delete;
  SignalGuard& operator=(const SignalGuard&) = delete;
  ~SignalGuard();

 private:
  std::array<struct sigaction, SIGSYS + 1> before_{};
};

struct Closer {
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

template <class Object>
using Owned = std::unique_ptr<Object, Closer>;

// `open` makes the object at the address that it is given.
template <class Object, class Open>
Owned<Object> open_object(const Library& library, const char* action, Open open,
                          Reason reason = Reason::LibfabricFailed) {
  Object* object = nullptr;
  library.check(open(&object), action, reason);
  return Owned<Object>(object);
}

}  // namespace tensorferry::detail::libfabric
