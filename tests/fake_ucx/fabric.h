// A libucp.so.0 that acts as RDMA NICs between the processes of one machine, and gives no order that a NIC need not
// give. It shows nothing about the real UCX, verbs or speed.
//
// The processes that name one folder in FAKE_UCX_FABRIC are on one fabric, with the ports nic0:1 to nic7:1. This file
// has what they share with the tests, which see the same layout through tests/python/fake_fabric.py.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

namespace fake_ucx {

enum class Cut : uint64_t { None, Silently, WithErrors };
enum class Refusal : uint64_t {
  HostRegistration = 1,
  VramRegistration = 2,
  KeyUnpacking = 4,
  RemoteAccess = 8,
  GpuDirect = 16,  // Registering VRAM succeeds, but leaves the NIC out.
};

struct Port {
  Cut present_cut() const { return packets >= cut_from ? cut.load() : Cut::None; }

  std::atomic<Cut> cut;
  std::atomic<uint64_t> cut_from;  // A count of packets, so that a cut can fall in the middle of a transfer.
  std::atomic<uint64_t> packets;   // Messages and fragments, in either direction.
  std::atomic<uint64_t> reads;     // Those that were posted here and have succeeded.
  std::atomic<uint64_t> bytes_read;
  std::atomic<uint64_t> bytes_written;  // By puts that were posted here.
};

struct Fabric {
  bool refuses(Refusal what) const { return (refusals & static_cast<uint64_t>(what)) != 0; }
  const char* transport() const { return is_like_efa != 0 ? "srd" : "rc_fake"; }
  // For a call after which the real UCX's behaviour is undefined. It fails the test, whichever process made it.
  void report_misuse(const char* what);

  std::atomic<uint64_t> seed;
  std::atomic<uint64_t> has_free_reads;  // They move nothing, and nothing is delayed.
  std::atomic<uint64_t> is_like_efa;     // The lanes are called srd, and raise no events.
  std::atomic<uint64_t> refusals;
  std::atomic<uint64_t> misuses;
  std::atomic<uint64_t> is_writing;  // See WriteLock.
  std::array<Port, 8> ports;
};

// Makes a write and the check of its key one step, as they are in a NIC. It passes over a holder that is dead or
// frozen.
class WriteLock {
 public:
  explicit WriteLock(Fabric& fabric);
  WriteLock(const WriteLock&) = delete;
  WriteLock& operator=(const WriteLock&) = delete;
  ~WriteLock() { fabric_.is_writing = 0; }

 private:
  Fabric& fabric_;
};

// Null if the folder has none.
std::shared_ptr<Fabric> map_fabric(const std::string& folder);

// Names a context, a worker or a registration among all processes. Never zero.
uint64_t unique_id();

}  // namespace fake_ucx

struct ucp_context {
  fake_ucx::Port& port() const { return fabric->ports.at(port_number); }

  std::string folder;
  std::shared_ptr<fake_ucx::Fabric> fabric;
  unsigned port_number;
  std::string port_name;
  uint64_t features;
  uint64_t id = fake_ucx::unique_id();
  std::atomic<unsigned> workers_made = 0;
};
