// NIXL's host interface, on TensorFerry. It matches source code, not binaries: rebuild the program against it.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "nixl_descriptors.h"
#include "nixl_params.h"
#include "nixl_types.h"

// Programs declare `class nixlAgent;` ahead, so it cannot be in a namespace. The tag keeps its symbols apart from those
// of a real NIXL instead.
#define TENSORFERRY_NIXL_API __attribute__((visibility("default"), abi_tag("tensorferry")))

class nixlAgentData;

// Every method may be called from any thread. One that fails logs the cause and returns a status below zero.
class nixlAgent {
 public:
  // Throws std::invalid_argument for a bad name or setting, and std::runtime_error if a port is taken.
  TENSORFERRY_NIXL_API nixlAgent(const std::string& name, const nixlAgentConfig& config);
  // Stops all transfers, and frees the handles that were not released.
  TENSORFERRY_NIXL_API ~nixlAgent();
  nixlAgent(const nixlAgent&) = delete;
  nixlAgent& operator=(const nixlAgent&) = delete;

  // "UCX" stands for the best path to each peer.
  TENSORFERRY_NIXL_API nixl_status_t getAvailPlugins(std::vector<nixl_backend_t>& names);
  TENSORFERRY_NIXL_API nixl_status_t getPluginParams(const nixl_backend_t& name, nixl_mem_list_t& types,
                                                     nixl_b_params_t& params) const;
  TENSORFERRY_NIXL_API nixl_status_t createBackend(const nixl_backend_t& name, const nixl_b_params_t& params,
                                                   nixlBackendH*& backend);
  TENSORFERRY_NIXL_API nixl_status_t getBackendParams(const nixlBackendH* backend, nixl_mem_list_t& types,
                                                      nixl_b_params_t& params) const;

  // Registers all entries or none.
  TENSORFERRY_NIXL_API nixl_status_t registerMem(const nixl_reg_dlist_t& list,
                                                 const nixl_opt_args_t* options = nullptr);
  // After NIXL_ERR_REPOST_ACTIVE bytes may still move: keep the memory, and call again with the same list.
  TENSORFERRY_NIXL_API nixl_status_t deregisterMem(const nixl_reg_dlist_t& list,
                                                   const nixl_opt_args_t* options = nullptr);
  // Asks the one storage back end in `options` which of the paths or keys exist.
  TENSORFERRY_NIXL_API nixl_status_t queryMem(const nixl_reg_dlist_t& list, std::vector<nixl_query_resp_t>& answers,
                                              const nixl_opt_args_t* options) const;

  TENSORFERRY_NIXL_API nixl_status_t getLocalMD(nixl_blob_t& metadata) const;
  TENSORFERRY_NIXL_API nixl_status_t getLocalPartialMD(const nixl_reg_dlist_t& list, nixl_blob_t& metadata,
                                                       const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t loadRemoteMD(const nixl_blob_t& metadata, std::string& peer);
  TENSORFERRY_NIXL_API nixl_status_t invalidateRemoteMD(const std::string& peer);
  TENSORFERRY_NIXL_API nixl_status_t makeConnection(const std::string& peer, const nixl_opt_args_t* options = nullptr);

  // These four return at once, and talk to a listener or to etcd in the background.
  TENSORFERRY_NIXL_API nixl_status_t sendLocalMD(const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t sendLocalPartialMD(const nixl_reg_dlist_t& list,
                                                        const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t invalidateLocalMD(const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t fetchRemoteMD(const std::string& peer, const nixl_opt_args_t* options = nullptr);
  // NIXL_ERR_NOT_FOUND until the metadata covers the list, but NIXL_ERR_NOT_ALLOWED once after a refused fetch.
  TENSORFERRY_NIXL_API nixl_status_t checkRemoteMD(const std::string& peer, const nixl_xfer_dlist_t& list) const;

  // `owner` is NIXL_INIT_AGENT for the local side. The agent's own name makes a remote side within the agent.
  TENSORFERRY_NIXL_API nixl_status_t prepXferDlist(const std::string& owner, const nixl_xfer_dlist_t& list,
                                                   nixlDlistH*& side, const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t prepXferDlist(const nixl_xfer_dlist_t& list, nixlDlistH*& side,
                                                   const nixl_opt_args_t* options = nullptr) const;
  // Indices count the blocks of all entries, in order.
  TENSORFERRY_NIXL_API nixl_status_t prepXferDlist(const std::string& owner, const nixl_stride_dlist_t& list,
                                                   nixlDlistH*& side, const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t prepXferDlist(const nixl_stride_dlist_t& list, nixlDlistH*& side,
                                                   const nixl_opt_args_t* options = nullptr) const;
  // Requests that were made from the list go on working. Releasing it twice is harmless.
  TENSORFERRY_NIXL_API nixl_status_t releasedDlistH(nixlDlistH* side) const;

  // With storage on either side, NIXL_READ fills the memory and NIXL_WRITE the storage.
  TENSORFERRY_NIXL_API nixl_status_t makeXferReq(nixl_xfer_op_t operation, const nixlDlistH* local,
                                                 const std::vector<int>& local_indices, const nixlDlistH* remote,
                                                 const std::vector<int>& remote_indices, nixlXferReqH*& request,
                                                 const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t makeXferReq(nixl_xfer_op_t operation, const nixlDlistH& local,
                                                 nixlIndexSpan local_indices, const nixlDlistH& remote,
                                                 nixlIndexSpan remote_indices, nixlXferReqH*& request,
                                                 const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t createXferReq(nixl_xfer_op_t operation, const nixl_xfer_dlist_t& local,
                                                   const nixl_xfer_dlist_t& remote, const std::string& peer,
                                                   nixlXferReqH*& request,
                                                   const nixl_opt_args_t* options = nullptr) const;

  // `options` replaces the request's notification, also with none. A post to storage never returns NIXL_SUCCESS.
  TENSORFERRY_NIXL_API nixl_status_t postXferReq(nixlXferReqH* request, const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t getXferStatus(nixlXferReqH* request) const;
  // Returns the request's status. With NIXL_IN_PROG the figures are filled in too, but the duration is not final.
  TENSORFERRY_NIXL_API nixl_status_t getXferTelemetry(const nixlXferReqH* request, nixl_xfer_telem_t& telemetry) const;
  TENSORFERRY_NIXL_API nixl_status_t queryXferBackend(const nixlXferReqH* request, nixlBackendH*& backend) const;
  // Succeeds when no more bytes will move. After NIXL_ERR_REPOST_ACTIVE the request survives; call again.
  TENSORFERRY_NIXL_API nixl_status_t releaseXferReq(nixlXferReqH* request) const;

  TENSORFERRY_NIXL_API nixl_status_t genNotif(const std::string& peer, const nixl_blob_t& message,
                                              const nixl_opt_args_t* options = nullptr) const;
  // Appends to `notifications`.
  TENSORFERRY_NIXL_API nixl_status_t getNotifs(nixl_notifs_t& notifications, const nixl_opt_args_t* options = nullptr);

  // It returns NIXL_ERR_NOT_SUPPORTED: there are no estimates.
  TENSORFERRY_NIXL_API nixl_status_t estimateXferCost(const nixlXferReqH* request, std::chrono::microseconds& duration,
                                                      std::chrono::microseconds& margin, nixl_cost_t& method,
                                                      const nixl_opt_args_t* options = nullptr) const;

  // Views of VRAM, for the calls in nixl_device.cuh on the thread's current GPU. Release one only after the kernels
  // that use it have ended. That logs what has gone wrong on it.
  TENSORFERRY_NIXL_API nixl_status_t prepMemView(const nixl_local_dlist_t& list, nixlMemViewH& view,
                                                 const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API nixl_status_t prepMemView(const nixl_remote_dlist_t& list, nixlMemViewH& view,
                                                 const nixl_opt_args_t* options = nullptr) const;
  TENSORFERRY_NIXL_API void releaseMemView(nixlMemViewH view) const;

 private:
  friend class nixlAgentData;
  std::unique_ptr<nixlAgentData> data_;
};
