#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

// What the plugin for an RDMA library, UCX or libfabric, does for the core. Both come from one build, and only the
// plugin knows the library's types.
namespace tensorferry::detail::rdma {

// Heads each message. Messages may overtake each other.
struct Label {
  uint64_t rail = 0;
  uint64_t number = 0;        // In the link's sequence, from 1. A message with 0 has no bytes.
  uint64_t acknowledged = 0;  // The sender has all messages up to this one.
};

using SharedBytes = std::shared_ptr<const std::string>;

struct Arrival {
  Label label;
  std::string bytes;
  const void* endpoint = nullptr;  // The handle() of the endpoint that it came by.
};

// Transfers only read. Device links write, and have contexts of their own, so that a card without writes still
// carries transfers.
enum class Access : uint8_t { Reads, Writes };

struct RegisteredMemory {
  void* handle = nullptr;
  std::string key;  // Lets a peer read it, and with Access::Writes also write it.
  // UCX skips an RDMA NIC that cannot take the memory, as VRAM without GPUDirect, and would copy it in software.
  bool is_on_nic = false;
};

// Unregisters when it is dropped.
using Registration = std::shared_ptr<const RegisteredMemory>;

// One one-sided read.
struct Read {
  uint64_t destination = 0;
  uint64_t source = 0;
  uint32_t length = 0;
  uint16_t registration = 0;  // These two are indices in the batch.
  uint16_t key = 0;
};

struct ReadBatch {
  std::span<const Read> reads;                         // They must last until the completion.
  std::vector<const RegisteredMemory*> registrations;  // Of the destinations. So must they.
  std::vector<std::string_view> keys;                  // Of the sources.
  bool into_vram = false;
};

// One one-sided write, or the atomic addition of a 64-bit word in DRAM, which may then be overwritten.
struct Write {
  uint64_t destination = 0;
  uint64_t source = 0;
  uint64_t length = 0;
  const RegisteredMemory* registration = nullptr;  // Of the source.
  uint32_t key = 0;                                // From Endpoint::add_key().
  bool from_vram = false;
  bool adds = false;
};

struct Lane {
  enum class Kind : uint8_t {
    Rdma,
    Messages,  // Fast, but without one-sided reads that we can use.
    CudaIpc,
    Slow,
    SlowWithReads,  // The owner's thread answers them, which still saves a copy at each end.
    Other,
  };

  std::string transport;
  std::string device;
  Kind kind = Kind::Other;
};

// Dropping it ends its operations, whose completions still follow. A call that throws has started nothing.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
  // For the peer's connect().
  virtual std::string address() const = 0;
  // Once, before any key or operation.
  virtual void connect(const std::string& peer_address) = 0;
  virtual void send(const Label& label, SharedBytes bytes, Completion done) = 0;
  // After `done` no byte of the batch lands any more, whether or not it has failed.
  virtual void read(const ReadBatch& batch, Completion done) = 0;
  // These two need Access::Writes. The first prepares a key of the peer's for many writes.
  virtual uint32_t add_key(std::string_view key) = 0;
  // The writes land in any order. They and their sources must last until `done`, by which the peer's NIC has them all.
  virtual void write(std::span<const Write> writes, Completion done) = 0;
  // `closed` follows the endpoint's destruction, once the library has ended its connection.
  virtual void when_closed(Completion closed) = 0;
  virtual std::vector<Lane> lanes() const = 0;
  virtual const void* handle() const = 0;
};

// For one thread at a time. Every callback runs inside progress(), after the library has returned, or as the worker is
// dropped, which ends all its operations.
class Worker {
 public:
  virtual ~Worker() = default;
  virtual std::unique_ptr<Endpoint> make_endpoint(std::function<void(const Error&)> on_failure) = 0;

  // True if anything happened.
  virtual bool progress() = 0;
  virtual bool has_operations() const = 0;
  // Asks for an event on the descriptor. False if there is work already.
  virtual bool arm() = 0;
  // Negative if there is none.
  virtual int descriptor() const = 0;
  // Whether a message can arrive without an event on the descriptor.
  virtual bool misses_events() const = 0;
};

// Thread-safe. Workers and registrations keep it alive.
class Context {
 public:
  virtual ~Context() = default;
  virtual std::unique_ptr<Worker> make_worker(std::function<void(Arrival)> on_arrival) = 0;
  virtual Registration register_memory(void* address, size_t length, bool vram) = 0;
  // Empty if VRAM is worth registering.
  virtual std::string why_no_vram() const = 0;
  // Such as "mlx5_0:1", or "memory" for shared memory.
  virtual bool has_device(std::string_view name) const = 0;
  // The version and the file of the library in use.
  virtual std::string origin() const = 0;
};

// Whether dlerror() tells of a lack of descriptors, memory or address space. It has no code for that.
inline bool tells_of_shortage(std::string_view loaders_text) {
  const auto says = [&](std::string_view words) { return loaders_text.find(words) != std::string_view::npos; };
  return says(errno_text(EMFILE)) || says(errno_text(ENFILE)) || says(errno_text(ENOMEM)) || says("failed to map") ||
         says("cannot map") || says("out of memory");
}

// The copy of the library that the search finds, whether or not it is of any use.
struct Installation {
  std::string file;  // Empty if none loads.
  std::string version;
  std::vector<std::string> load_errors;  // The loader's words on the copies that exist but do not load.
};

}  // namespace tensorferry::detail::rdma
