// What reads and writes have in common.
#pragma once

#include "endpoint.h"
#include "memory.h"

struct ucp_rkey {
  fake_ucx::Key key;
  ucp_worker& worker;
  uint64_t peer;
  std::shared_ptr<void> lifetime = std::make_shared<char>();
};

namespace fake_ucx {

struct Fragment {
  size_t offset;
  size_t length;
};

// In random order.
std::vector<Fragment> tear(size_t length, ucp_worker& worker);

// Of the key, the local buffer and the endpoint.
ucs_status_t check_operation(const ucp_ep& endpoint, const ucp_rkey& key, const ucp_request_param_t& parameters,
                             uint64_t buffer, size_t length);

// In writes.cpp. A read does not pass the writes before it.
void land_held_back_writes(ucp_ep& endpoint);

}  // namespace fake_ucx
