// NCCL-EP 0.2's C interface, as TensorFerry's libnccl_ep.so.0 offers it. Names, numbers and layouts are NCCL-EP's.
//
// Below, R is the ranks, L the experts of a rank, T max_dispatch_tokens_per_rank, t the tokens of a call, K top-k and H
// the width of a row. LL and HT are the two algorithms. A call that fails logs its cause on standard error.
#pragma once

#include <nccl.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_EP_MAJOR 0
#define NCCL_EP_MINOR 2
#define NCCL_EP_PATCH 0
#define NCCL_EP_VERSION_CODE 200
#define NCCL_EP_API_VERSION 2
#define NCCL_EP_AUTO 0
#define NCCL_EP_MAGIC 0xC00FFFEEu
#define NCCL_EP_TENSOR_MAGIC 0xCAFECAFE

#ifndef ncclFloat4x2
#define ncclFloat4x2 ((ncclDataType_t)12)  // A byte with two FP4 values.
#endif

typedef enum { NCCL_EP_ALGO_LOW_LATENCY, NCCL_EP_ALGO_HIGH_THROUGHPUT } ncclEpAlgorithm_t;
typedef enum { NCCL_EP_FWD_PASS, NCCL_EP_BWD_PASS } ncclEpPassDir_t;
typedef enum { NCCL_EP_OVERFLOW_AUTO, NCCL_EP_OVERFLOW_TRAP, NCCL_EP_OVERFLOW_DROP } ncclEpOverflowPolicy_t;
typedef enum { NCCL_EP_ZERO_COPY_AUTO, NCCL_EP_ZERO_COPY_OFF, NCCL_EP_ZERO_COPY_ON } ncclEpZeroCopyMode_t;
typedef enum { NCCL_EP_EXPERT_ID_AUTO, NCCL_EP_EXPERT_ID_LOCAL, NCCL_EP_EXPERT_ID_GLOBAL } ncclEpExpertIdKind_t;
typedef enum { NCCL_EP_COMB_QUANT_NONE, NCCL_EP_COMB_QUANT_NVFP4 } ncclEpCombQuant_t;

typedef enum {
  NCCL_EP_LAYOUT_UNSET,
  NCCL_EP_LAYOUT_EXPERT_MAJOR,  // A row for each token and expert. LL: [L, R * T, H]. HT: [rows, H].
  NCCL_EP_LAYOUT_RANK_MAJOR,    // LL. A row for each token: [R, T, H].
  NCCL_EP_LAYOUT_FLAT,          // HT. A row for each token: [rows, H].
} ncclEpLayout_t;

typedef enum {
  NCCL_EP_DISP_QUANT_NONE,
  NCCL_EP_DISP_QUANT_FWD,         // The caller has quantised. Rows and scales travel as bytes.
  NCCL_EP_DISP_QUANT_DS_FP8E3M4,  // LL. BF16 becomes E4M3, with a float32 scale for each 128 channels.
} ncclEpDispQuant_t;

typedef struct ncclEpGroup* ncclEpGroup_t;
typedef struct ncclEpHandle* ncclEpHandle_t;

// Start each struct from its _INIT macro, which sets `size` and `magic`. Fields beyond `size` count as zero.

// Describes a dense array on the GPU, and owns nothing.
typedef struct ncclEpTensor {
  unsigned int size, magic;
  unsigned int ndim;
  ncclDataType_t datatype;
  void* data;
  ncclWindow_t win_hdl;  // With `win_offset`, locates the array if `data` is null.
  uint64_t win_offset;
  size_t* sizes;
} ncclEpTensor_t;

typedef struct {
  unsigned int size, magic;
} ncclEpTensorAllocConfig_t;

typedef cudaError_t (*ncclEpAllocFn_t)(void** ptr, size_t size, void* context);
typedef cudaError_t (*ncclEpFreeFn_t)(void* ptr, void* context);

// Allocates the memory of handles. Give both functions or neither.
typedef struct {
  ncclEpAllocFn_t alloc_fn;
  ncclEpFreeFn_t free_fn;
  void* context;
} ncclEpAllocConfig_t;

typedef struct {
  unsigned int size, magic;
  unsigned int version;
  ncclEpAlgorithm_t algorithm;
  unsigned int num_experts;  // R * L.
  unsigned int max_dispatch_tokens_per_rank;
  unsigned int max_recv_tokens_per_rank;  // HT: the most rows that may arrive; 0 allows any number.
  unsigned int max_token_bytes;           // Of a row and its scales, in a dispatch or a combine.
  unsigned long int rdma_buffer_size;     // LL: anything but 0 reserves room for every layout at once.
  unsigned int num_qp_per_rank;           // No effect.
  unsigned int num_channels;              // No effect.
  unsigned int max_num_sms;
  ncclEpAllocConfig_t alloc;
  unsigned int enable_mask;        // LL: go on without a lost rank.
  uint64_t timeout_ns;             // 0 means 100 s. NCCL_EP_TIMEOUT_MS wins over it.
  ncclEpZeroCopyMode_t zero_copy;  // No effect.
  ncclEpOverflowPolicy_t overflow_policy;
  unsigned int num_topk;  // The largest K, or 0.
  unsigned char padding_v2[4];
} ncclEpGroupConfig_t;

// The counts that the caller wants; each may be null. LL writes them in the dispatch, and HT in the handle's update.
// LL takes int32, and HT also int64. In HT's expert-major layout they include the padding.
typedef struct {
  unsigned int size, magic;
  ncclEpTensor_t* expert_counters;     // [L].
  ncclEpTensor_t* src_rank_counters;   // [R]; LL.
  ncclEpTensor_t* expert_offsets;      // [L]; HT, expert-major.
  ncclEpTensor_t* recv_total_counter;  // [1]; HT.
  ncclEpExpertIdKind_t recv_topk_idx_kind;
  unsigned char padding_v2[4];
} ncclEpLayoutInfo_t;

typedef struct {
  unsigned int size, magic;
  ncclEpTensor_t* tokens;        // [t, H].
  ncclEpTensor_t* topk_weights;  // [t, K], float32.
  ncclEpTensor_t* scales;        // [t, any], with NCCL_EP_DISP_QUANT_FWD.
} ncclEpDispatchInputs_t;

// Each has the layout's rows as its first axes.
typedef struct {
  unsigned int size, magic;
  ncclEpTensor_t* tokens;
  ncclEpTensor_t* topk_weights;  // K for each row; a single one in HT's expert-major layout, and none in LL's.
  ncclEpTensor_t* scales;
  ncclEpTensor_t* topk_idx;  // K for each row, with -1 for other ranks' experts and in unused rows. Not expert-major.
} ncclEpDispatchOutputs_t;

typedef struct {
  unsigned int size, magic;
  ncclEpTensor_t* tokens;        // In the layout of the dispatch's output: BF16, FP16 or FP32.
  ncclEpTensor_t* topk_weights;  // HT backward: the gradients of the weights that arrived.
  ncclEpTensor_t* scales;        // Refused, as is NCCL_EP_COMB_QUANT_NVFP4.
} ncclEpCombineInputs_t;

typedef struct {
  unsigned int size, magic;
  ncclEpTensor_t* tokens;        // [t, H].
  ncclEpTensor_t* topk_weights;  // [t, K]. Read in LL's expert-major layout, and written by HT backward.
} ncclEpCombineOutputs_t;

typedef struct {
  unsigned int size, magic;
  size_t dispatch_output_per_expert_alignment;  // HT, expert-major: a power of two. Rows of padding are zeros.
} ncclEpHandleConfig_t;

typedef struct {
  unsigned int size, magic;
  unsigned int send_only;     // Leaves the receiving to ncclEpComplete().
  unsigned int round_scales;  // Up to powers of two, with NCCL_EP_DISP_QUANT_DS_FP8E3M4.
  ncclEpPassDir_t pass_direction;
  ncclEpDispQuant_t quant_recipe;
} ncclEpDispatchConfig_t;

typedef struct {
  unsigned int size, magic;
  unsigned int send_only;
  ncclEpPassDir_t pass_direction;
  ncclEpCombQuant_t quant_recipe;
} ncclEpCombineConfig_t;

typedef struct ncclEpCompleteConfig {
  unsigned int size, magic;
} ncclEpCompleteConfig_t;

#define NCCL_EP_STRUCT_INIT(type, cookie) ((type){.size = sizeof(type), .magic = (cookie)})
#define NCCL_EP_TENSOR_INIT_INLINE .size = sizeof(ncclEpTensor_t), .magic = NCCL_EP_TENSOR_MAGIC
#define NCCL_EP_TENSOR_INIT NCCL_EP_STRUCT_INIT(ncclEpTensor_t, NCCL_EP_TENSOR_MAGIC)
#define NCCL_EP_TENSOR_ALLOC_CONFIG_INIT NCCL_EP_STRUCT_INIT(ncclEpTensorAllocConfig_t, NCCL_EP_MAGIC)
#define NCCL_EP_LAYOUT_INFO_INIT NCCL_EP_STRUCT_INIT(ncclEpLayoutInfo_t, NCCL_EP_MAGIC)
#define NCCL_EP_DISPATCH_INPUTS_INIT NCCL_EP_STRUCT_INIT(ncclEpDispatchInputs_t, NCCL_EP_MAGIC)
#define NCCL_EP_DISPATCH_OUTPUTS_INIT NCCL_EP_STRUCT_INIT(ncclEpDispatchOutputs_t, NCCL_EP_MAGIC)
#define NCCL_EP_COMBINE_INPUTS_INIT NCCL_EP_STRUCT_INIT(ncclEpCombineInputs_t, NCCL_EP_MAGIC)
#define NCCL_EP_COMBINE_OUTPUTS_INIT NCCL_EP_STRUCT_INIT(ncclEpCombineOutputs_t, NCCL_EP_MAGIC)
#define NCCL_EP_HANDLE_CONFIG_INIT NCCL_EP_STRUCT_INIT(ncclEpHandleConfig_t, NCCL_EP_MAGIC)
#define NCCL_EP_DISPATCH_CONFIG_INIT NCCL_EP_STRUCT_INIT(ncclEpDispatchConfig_t, NCCL_EP_MAGIC)
#define NCCL_EP_COMBINE_CONFIG_INIT NCCL_EP_STRUCT_INIT(ncclEpCombineConfig_t, NCCL_EP_MAGIC)
#define NCCL_EP_COMPLETE_CONFIG_INIT NCCL_EP_STRUCT_INIT(ncclEpCompleteConfig_t, NCCL_EP_MAGIC)
#define NCCL_EP_GROUP_CONFIG_INIT \
  ((ncclEpGroupConfig_t){.size = sizeof(ncclEpGroupConfig_t), .magic = NCCL_EP_MAGIC, .version = NCCL_EP_API_VERSION})

// Every `layout_info`, and every `config` but the group's, may be null.
#pragma GCC visibility push(default)

ncclResult_t ncclEpGetVersion(int* version);

// Makes a description with its own copy of `sizes`. The caller sets its `data`.
ncclResult_t ncclEpTensorAlloc(ncclEpTensor_t** tensor, unsigned int ndim, ncclDataType_t datatype, const size_t* sizes,
                               const ncclEpTensorAllocConfig_t* config);
ncclResult_t ncclEpTensorDestroy(ncclEpTensor_t* tensor);

// For all ranks of `comm`, which must outlive the group.
ncclResult_t ncclEpCreateGroup(ncclEpGroup_t* ep_group, ncclComm_t comm, const ncclEpGroupConfig_t* config);
ncclResult_t ncclEpGroupDestroy(ncclEpGroup_t ep_group);

// HT may give -1 for `num_topk`.
ncclResult_t ncclEpHandleMemSize(ncclEpGroup_t ep_group, ncclEpLayout_t layout, const ncclEpHandleConfig_t* config,
                                 size_t* size_out, int num_topk);
// `handle_mem` is null, or has ncclEpHandleMemSize() bytes. With an `rdma_buffer_size` of 0, an LL expert-major handle
// may enlarge the group's buffers. All ranks must then make it together, and the group's earlier graphs become invalid.
ncclResult_t ncclEpInitHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                              const ncclEpHandleConfig_t* config, int num_topk, const ncclEpTensor_t* handle_mem);
// `topk_idx` is [t, K], int32 or int64. HT copies it, and all ranks take part. LL reads it in each later dispatch.
ncclResult_t ncclEpUpdateHandle(ncclEpHandle_t handle, const ncclEpTensor_t* topk_idx,
                                const ncclEpLayoutInfo_t* layout_info, cudaStream_t stream);
// The previous two in one call.
ncclResult_t ncclEpCreateHandle(ncclEpHandle_t* handle, ncclEpGroup_t ep_group, ncclEpLayout_t layout,
                                const ncclEpTensor_t* topk_idx, const ncclEpLayoutInfo_t* layout_info,
                                const ncclEpHandleConfig_t* config, cudaStream_t stream);
ncclResult_t ncclEpHandleDestroy(ncclEpHandle_t handle);

ncclResult_t ncclEpDispatch(ncclEpHandle_t handle, const ncclEpDispatchInputs_t* inputs,
                            const ncclEpDispatchOutputs_t* outputs, const ncclEpLayoutInfo_t* layout_info,
                            const ncclEpDispatchConfig_t* config, cudaStream_t stream);
// Follows the handle's latest dispatch. It applies weights only in LL's expert-major layout.
ncclResult_t ncclEpCombine(ncclEpHandle_t handle, const ncclEpCombineInputs_t* inputs,
                           const ncclEpCombineOutputs_t* outputs, const ncclEpCombineConfig_t* config,
                           cudaStream_t stream);
// Receives after a call with `send_only`, and does nothing after any other.
ncclResult_t ncclEpComplete(ncclEpHandle_t handle, const ncclEpCompleteConfig_t* config, cudaStream_t stream);

// The rest needs `enable_mask`. A mask has R words, with 1 for an active rank. This one is on the GPU.
ncclResult_t ncclEpMaskQuery(ncclEpGroup_t ep_group, int* mask_status, cudaStream_t stream);
// This one is on the host. It cannot bring back a rank that was lost.
ncclResult_t ncclEpMaskUpdate(ncclEpGroup_t ep_group, const int* mask, cudaStream_t stream);
// Makes all ranks active again. Every rank of the communicator must call it.
ncclResult_t ncclEpMaskClean(ncclEpGroup_t ep_group, cudaStream_t stream);
// Gives 1 if a finished operation has lost a rank since the last ncclEpErrorClear(), and otherwise 0.
ncclResult_t ncclEpGetAsyncError(ncclEpGroup_t ep_group, int* error_out);
ncclResult_t ncclEpErrorClear(ncclEpGroup_t ep_group);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
