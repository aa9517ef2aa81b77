// A libfabric.so.1 with one provider, which makes the demands of EFA's fabric efa-direct and gives as little: no order,
// no wait object, messages of one packet, and -FI_EAGAIN at any time. It shows nothing about the real EFA or speed.
//
// The fake UCX carries its traffic, so it has that fabric's delays, torn reads, faults and counters. Its cards are the
// ports in UCX_NET_DEVICES.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <ucp/api/ucp.h>

#include <deque>
#include <set>

#include "../fake_ucx/fabric.h"

namespace fake_efa {

inline constexpr size_t kLongestMessage = 8928;
inline constexpr size_t kLongestOneSided = 3'000'001;  // Less than a segment, and no round number.

// Each object is derived from libfabric's, whose first member is the fid.
template <class Object, class Handle>
Object& object_of(Handle* handle) {
  return *reinterpret_cast<Object*>(handle);
}

template <class Object>
fi_ops* deleting_ops() {
  static fi_ops ops = [] {
    fi_ops made{};
    made.close = [](fid* handle) {
      delete &object_of<Object>(handle);
      return 0;
    };
    return made;
  }();
  return &ops;
}

// Null if the fabric has no such port.
ucp_context_h open_port(const std::string& name);

struct Domain : fid_domain {
  ~Domain() { ucp_cleanup(context); }
  // Fails the test unless the condition holds.
  bool expect(bool condition, const char* misuse) const {
    if (!condition) context->fabric->report_misuse(misuse);
    return condition;
  }
  // A key is a number, so the packed key that it stands for lies in a file.
  std::string file_of(uint64_t key) const { return context->folder + "/key-" + std::to_string(key); }

  ucp_context_h context = nullptr;
  bool has_vram = false;
  std::atomic<size_t> users = 0;
};

struct Region : fid_mr {
  ~Region();

  Domain* domain = nullptr;
  ucp_mem_h memory = nullptr;
  const char* begin = nullptr;
  size_t length = 0;
  uint64_t access = 0;
  std::atomic<size_t> operations = 0;
};

struct Endpoint;

struct CompletionQueue : fid_cq {
  std::set<Endpoint*> endpoints;
  std::deque<fi_cq_err_entry> entries;
  size_t size = 0;
  Domain* domain = nullptr;
  bool has_lost_an_endpoint = false;
};

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** made, void* context);
int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** made, void* context);
int open_addresses(fid_domain* domain, fi_av_attr* attributes, fid_av** made, void* context);
void progress(Endpoint& endpoint);

}  // namespace fake_efa
