#pragma once

#include <ucp/api/ucp.h>

#include <string>

#include "tensorferry/reason.h"
#include "transports/ucx/plugin.h"

namespace tensorferry::detail::ucx {

using namespace rdma;  // NOLINT(google-build-using-namespace): the interface that this plugin implements.

#define TENSORFERRY_UCX_CALLS(CALL)    \
  CALL(ucp_am_send_nbx)                \
  CALL(ucp_atomic_op_nbx)              \
  CALL(ucp_cleanup)                    \
  CALL(ucp_config_modify)              \
  CALL(ucp_config_print)               \
  CALL(ucp_config_read)                \
  CALL(ucp_config_release)             \
  CALL(ucp_context_print_info)         \
  CALL(ucp_context_query)              \
  CALL(ucp_ep_close_nbx)               \
  CALL(ucp_ep_create)                  \
  CALL(ucp_ep_flush_nbx)               \
  CALL(ucp_ep_query)                   \
  CALL(ucp_ep_rkey_unpack)             \
  CALL(ucp_get_nbx)                    \
  CALL(ucp_get_version)                \
  CALL(ucp_init_version)               \
  CALL(ucp_mem_map)                    \
  CALL(ucp_mem_unmap)                  \
  CALL(ucp_put_nbx)                    \
  CALL(ucp_request_free)               \
  CALL(ucp_rkey_buffer_release)        \
  CALL(ucp_rkey_destroy)               \
  CALL(ucp_rkey_pack)                  \
  CALL(ucp_worker_arm)                 \
  CALL(ucp_worker_create)              \
  CALL(ucp_worker_destroy)             \
  CALL(ucp_worker_get_efd)             \
  CALL(ucp_worker_progress)            \
  CALL(ucp_worker_query)               \
  CALL(ucp_worker_release_address)     \
  CALL(ucp_worker_set_am_recv_handler) \
  CALL(ucs_status_string)

// UCX's entry points. They are looked up at run time, so that the machine's own UCX, with its RDMA drivers, is used.
struct Library {
#define TENSORFERRY_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TENSORFERRY_UCX_CALLS(TENSORFERRY_DECLARE)
#undef TENSORFERRY_DECLARE

  std::string origin;

  // Throws "UCX cannot <action>: <status>".
  void check(ucs_status_t status, const char* action, Reason reason = Reason::UcxFailed) const;
};

// The first success holds for the whole process. `wanted` is a file, a folder or empty. A child that was forked
// during this call never makes it: see Options::claim.
const Library& load_library(const std::string& wanted);

// What load_library() finds, also where it then refuses it.
Installation installation_of(const std::string& wanted);

}  // namespace tensorferry::detail::ucx
