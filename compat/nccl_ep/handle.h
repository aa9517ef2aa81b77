#pragma once

#include "arguments.h"
#include "group.h"

namespace tensorferry::nccl_ep {

inline constexpr size_t kChannelsPerScale = 128;  // Of FP8.

// A handle's shape, and where the parts of its device memory start. The routing comes first.
struct HandlePlan {
  HandlePlan(const Group& group, const ncclEpLayout_t& layout, const ncclEpHandleConfig_t* config, int top_k);

  moe::Shape shape;  // With the largest top-k that an update may bring.
  size_t expert_counts = 0;
  size_t rank_counts = 0;
  size_t ids = 0;            // High throughput keeps a copy.
  size_t received_ids = 0;   // Where the Exchange delivers the ids that the caller wants as int64.
  size_t scale_columns = 0;  // Where the Exchange delivers the FP8 scales of the low-latency expert-major layout.
  size_t bytes = 0;
};

// One routing, and the dispatches and combines that follow it.
class Handle {
 public:
  // Without `memory` it allocates its own.
  Handle(std::shared_ptr<Group> group, const HandlePlan& plan, const ncclEpTensor_t* memory);

  const Device& device() const { return group_->device(); }
  void require_complete() const;

  void update(const ncclEpTensor_t& topk_idx, const ncclEpLayoutInfo_t& info, cudaStream_t stream);
  void dispatch(const ncclEpDispatchInputs_t& inputs, const ncclEpDispatchOutputs_t& outputs,
                const ncclEpLayoutInfo_t& info, const ncclEpDispatchConfig_t& config, cudaStream_t stream);
  void combine(const ncclEpCombineInputs_t& inputs, const ncclEpCombineOutputs_t& outputs,
               const ncclEpCombineConfig_t& config, cudaStream_t stream);
  void complete(cudaStream_t stream);

 private:
  // Where a dispatch delivers, and what is left to do afterwards.
  struct Delivery {
    moe::Arrivals arrivals = {};
    TouchUp touch_up = {};
  };

  Array read(const ncclEpTensor_t* tensor, const char* name, const Axes& axes,
             std::initializer_list<ncclDataType_t> types = {}) const {
    return read_tensor(group_->communicator(), tensor, name, axes, types);
  }

  template <class Element>
  Element* part(size_t offset) const {
    return reinterpret_cast<Element*>(memory_ + offset);
  }

  bool is(moe::Layout layout) const { return shape_.layout == layout; }
  bool has_row_for_each_token() const { return is(moe::Layout::Flat) || is(moe::Layout::RankMajor); }
  bool is_backward(const ncclEpPassDir_t& direction) const;
  // The first axes of the layout's arrays. `rows` is for the layouts whose caller chooses them.
  Axes row_axes(size_t rows) const;
  Array read_row_weights(const ncclEpTensor_t* tensor, const char* name, size_t rows) const;
  void require_room(size_t row_bytes, const char* name) const;
  void defer(std::function<void(cudaStream_t)> receive);

  // Without rows as yet.
  moe::Tokens tokens_for(const Array& ids, const float* weights) const;
  Delivery read_counters(const ncclEpLayoutInfo_t& info) const;
  void touch_up(TouchUp work, cudaStream_t stream) const;
  moe::Tokens read_tokens(const ncclEpDispatchInputs_t& inputs, const ncclEpDispatchConfig_t& config) const;
  void read_output_rows(const ncclEpDispatchInputs_t& inputs, const ncclEpDispatchOutputs_t& outputs,
                        const moe::Tokens& tokens, Delivery& delivery) const;
  void read_output_choices(const ncclEpDispatchOutputs_t& outputs, bool wants_global_ids, Delivery& delivery) const;

  std::shared_ptr<Group> group_;
  HandlePlan plan_;
  std::shared_ptr<void> own_memory_;
  std::byte* memory_;

  // From the latest update.
  moe::Shape shape_;
  std::optional<Array> ids_;
  ncclEpExpertIdKind_t id_kind_ = NCCL_EP_EXPERT_ID_AUTO;

  // From the latest dispatch since then.
  std::optional<moe::Handle> routing_;
  size_t rows_ = 0;

  std::function<void(cudaStream_t)> receive_;  // What a call with `send_only` has left to do.
};

}  // namespace tensorferry::nccl_ep
