// Registered memory and its keys.
#pragma once

#include <sys/types.h>
#include <ucp/api/ucp.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "fabric.h"

namespace fake_ucx {

// Only the fake CUDA driver's.
bool reaches_vram();

// All that another process needs to use a registration without its owner's help.
struct Key {
  bool covers(uint64_t start, size_t count) const {
    return start >= address && count <= length && start - address <= length - count;
  }
  bool is_vram() const { return reinterpret_cast<uint64_t>(view) != address; }
  // False if the registration has ended. The second needs a WriteLock.
  bool fetch(uint64_t start, std::span<char> bytes) const;
  bool deposit(uint64_t start, std::span<const char> bytes) const;

  uint64_t memory_domains;  // First, as in UCX's keys. The NIC's is the only one.
  pid_t process;
  uint64_t context;
  uint64_t address;
  uint64_t length;
  uint64_t protection;
  char* view;  // Where the owner's process maps the bytes. For VRAM that is not at their address.
  uint64_t id;
  const void* id_holder;  // A word of the owner's, which holds the id while the registration lasts.
};

struct Registration {
  // False if the registration has ended.
  bool store(uint64_t start, std::span<const char> bytes);
  void end();

  Key key{};
  ucs_memory_type_t memory_type = UCS_MEMORY_TYPE_HOST;
  std::span<char> vram_pages;
  std::mutex mutex;
  std::atomic<uint64_t> live_id = 0;
};

}  // namespace fake_ucx

struct ucp_mem {
  std::shared_ptr<fake_ucx::Registration> registration;
};
