// The functions of nccl_ep.h.
#include <vector>

#include "handle.h"

namespace ep = tensorferry::nccl_ep;
using ep::guarded;
using ep::read_struct;
using ep::required;

// Its handles share the group, so that they get a status if they are used after it has been destroyed.
struct ncclEpGroup {
  std::shared_ptr<ep::Group> group;
};

struct ncclEpHandle : ep::Handle {
  using Handle::Handle;
};

namespace {

struct AllocatedTensor : ncclEpTensor_t {
  std::vector<size_t> own_sizes;
};

ep::Group& group_of(ncclEpGroup_t ep_group) { return *required(ep_group, "ep_group").group; }

std::unique_ptr<ncclEpHandle> new_handle(ncclEpGroup_t ep_group, const ncclEpLayout_t& layout,
                                         const ncclEpHandleConfig_t* config, int top_k, const ncclEpTensor_t* memory) {
  const ep::HandlePlan plan(group_of(ep_group), layout, config, top_k);
  return std::make_unique<ncclEpHandle>(ep_group->group, plan, memory);
}

}  // namespace

ncclResult_t ncclEpGetVersion(int* version) {
  return guarded(__func__, [&] { required(version, "version") = NCCL_EP_VERSION_CODE; });
}

ncclResult_t ncclEpTensorAlloc(ncclEpTensor_t** tensor, unsigned int ndim, ncclDataType_t datatype, const size_t* sizes,
                               const ncclEpTensorAllocConfig_t* config) {
  return guarded(__func__, [&] {
    required(tensor, "tensor") = nullptr;
    read_struct(config, "config");
    ep::bytes_of(datatype, "datatype");
    if (ndim == 0 || sizes == nullptr) ep::refuse("ndim is 0, or sizes is null");
    auto* made = new AllocatedTensor{
        {sizeof(ncclEpTensor_t), ep::kAllocatedTensorMagic, ndim, datatype, nullptr, nullptr, 0, nullptr},
        {sizes, sizes + ndim}};
    made->sizes = made->own_sizes.data();
    *tensor = made;
  });
}

ncclResult_t ncclEpTensorDestroy(ncclEpTensor_t* tensor) {
  return guarded(__func__, [&] {
    if (tensor != nullptr && tensor->magic != ep::kAllocatedTensorMagic)
      ep::refuse("tensor is not ncclEpTensorAlloc's");
    delete static_cast<AllocatedTensor*>(tensor);
  });
}

ncclResult_t ncclEpCreateGroup(ncclEpGroup_t* ep_group, ncclComm_t comm, const ncclEpGroupConfig_t* config) {
  return guarded(__func__, [&] {
    required(ep_group, "ep_group") = nullptr;
    *ep_group = new ncclEpGroup{std::make_shared<ep::Group>(comm, config)};
  });
}

ncclResult_t ncclEpGroupDestroy(ncclEpGroup_t ep_group) {
  return guarded(__func__, [&] {
    if (const std::unique_ptr<ncclEpGroup> ended{ep_group}) ended->group->close();
  });
}

ncclResult_t ncclEpHandleMemSize(ncclEpGroup_t ep_group, ncclEpLayout_t layout, const ncclEpHandleConfig_t* config,
                                 size_t* size_out, int num_topk) {
  return guarded(__func__, [&] {
    required(size_out, "size_out") = ep::HandlePlan(group_of(ep_group), layout, config, num_topk).bytes;
  });
}

ncclResult_t ncclEpInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                              const ncclEpHandleConfig_t* config, int num_topk, const ncclEpTensor_t* handle_mem) {
  return guarded(__func__, [&] {
    required(handle, "handle") = nullptr;
    *handle = new_handle(ep_group, layout, config, num_topk, handle_mem).release();
  });
}

ncclResult_t ncclEpUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t* topk_idx,
                                const ncclEpLayoutInfo_t* layout_info, cudaStream_t stream) {
  return guarded(__func__, [&] {
    required(handle, "handle").update(required(topk_idx, "topk_idx"), read_struct(layout_info, "layout_info"), stream);
  });
}

ncclResult_t ncclEpCreateHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                                const ncclEpTensor_t* topk_idx, const ncclEpLayoutInfo_t* layout_info,
                                const ncclEpHandleConfig_t* config, cudaStream_t stream) {
  return guarded(__func__, [&] {
    required(handle, "handle") = nullptr;
    const ep::Array ids = ep::read_tensor(group_of(ep_group).communicator(), &required(topk_idx, "topk_idx"),
                                          "topk_idx", ep::Axes() + ep::Axes::kAny + ep::Axes::kAny);
    auto made = new_handle(ep_group, layout, config, static_cast<int>(std::min<size_t>(ids.width, INT32_MAX)), nullptr);
    made->update(*topk_idx, read_struct(layout_info, "layout_info"), stream);
    *handle = made.release();
  });
}

ncclResult_t ncclEpHandleDestroy(ncclEpHandle_t handle) {
  return guarded(__func__, [&] {
    if (handle == nullptr) return;
    handle->require_complete();  // Its message would block the group's later calls.
    const ep::Device::Scope scope(handle->device());
    delete handle;
  });
}

ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                            const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                            const ncclEpDispatchConfig_t* config, cudaStream_t stream) {
  return guarded(__func__, [&] {
    required(handle, "handle")
        .dispatch(read_struct(inputs, "inputs"), read_struct(outputs, "outputs"),
                  read_struct(layout_info, "layout_info"), read_struct(config, "config"), stream);
  });
}

ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                           const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                           cudaStream_t stream) {
  return guarded(__func__, [&] {
    required(handle, "handle")
        .combine(read_struct(inputs, "inputs"), read_struct(outputs, "outputs"), read_struct(config, "config"), stream);
  });
}

ncclResult_t ncclEpComplete(ncclEpHandle_t handle, const ncclEpCompleteConfig_t* config, cudaStream_t stream) {
  return guarded(__func__, [&] {
    read_struct(config, "config");
    required(handle, "handle").complete(stream);
  });
}

ncclResult_t ncclEpMaskQuery(ncclEpGroup_t ep_group, int* mask_status, cudaStream_t stream) {
  return guarded(__func__, [&] { group_of(ep_group).read_mask(mask_status, stream); });
}

ncclResult_t ncclEpMaskUpdate(ncclEpGroup_t ep_group, const int* mask, cudaStream_t stream) {
  return guarded(__func__, [&] { group_of(ep_group).set_mask(&required(mask, "mask"), stream); });
}

ncclResult_t ncclEpMaskClean(ncclEpGroup_t ep_group, cudaStream_t stream) {
  return guarded(__func__, [&] { group_of(ep_group).readmit_all(stream); });
}

ncclResult_t ncclEpGetAsyncError(ncclEpGroup_t ep_group, int* error_out) {
  return guarded(__func__, [&] { required(error_out, "error_out") = group_of(ep_group).has_lost_rank() ? 1 : 0; });
}

ncclResult_t ncclEpErrorClear(ncclEpGroup_t ep_group) {
  return guarded(__func__, [&] { group_of(ep_group).forget_lost_ranks(); });
}
