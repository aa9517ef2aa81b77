// Times FlashInfer's one-sided all-to-all with all ranks in this process and on one GPU: a stream and a graph a rank.
//
// FlashInfer's own bindings want a process and a GPU for each rank. This file stands in for them: it lays out the
// workspaces, in plain device memory, and calls FlashInfer's launch functions. flashinfer_timing.py compiles it.

// Made at build time from the installed package.
#include "flashinfer_kernels.cu"

#include <algorithm>
#include <array>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#define CHECK_CUDA(call) throw_if_failed(call, #call)

// As _Case in flashinfer_timing.py. In the unnamed namespace it would keep time_flashinfer from being exported.
struct Case {
  int ranks;
  int tokens;     // Of a rank. It is the capacity too, since FlashInfer sizes its grids by each step's token count.
  int sms;        // Of a stream.
  int fp8;        // For the dispatch. The combine is always BF16.
  int zero_copy;  // The experts' answers are in the workspace already.
};

namespace {

namespace rival = tensorrt_llm::kernels::moe_comm;
using Bf16 = __nv_bfloat16;
using Streams = std::vector<cudaStream_t>;

constexpr int kHidden = 7168, kTopK = 8, kExperts = 256;  // As _MODEL in flashinfer_timing.py.
constexpr int kMostRanks = 8, kMostTokens = 128, kMostPayloads = 4, kMostSms = 256;
constexpr int kSteps = 10, kReplays = 21;  // As in gpu_timing.py.
constexpr int kRuns = 3;
constexpr int kRowBytes = kHidden * sizeof(Bf16);
constexpr int kNoExpert = -1;
constexpr int64_t kTimeoutCycles = 2'000'000'000;  // About 1 s. FlashInfer's default would make a hang last minutes.
constexpr int64_t kHeadStartCycles = 30'000'000;   // About 15 ms.

enum Operations { kDispatch = 1, kCombine = 2, kPair = kDispatch | kCombine };

// Offsets into a rank's workspace, in the order that FlashInfer's bindings use.
struct Layout {
  static constexpr int64_t kRound = 0, kTokenCounter = 4, kSendCounters = 8;
  int64_t receive_counters;  // Two banks with a count for each source. The round's parity picks the bank.
  int64_t dispatch_flags[2];
  int64_t target_ranks, target_slots;
  int64_t received[kMostPayloads], received_end;
  int64_t combine_flags[2];
  int64_t combine_input;
  int64_t size;
};

// All ranks' memory. It is plain data, so that a kernel can take it.
struct World {
  Case c;
  int payloads;  // Rows, their scales if FP8, expert ids, weights.
  int ids_payload;
  int token_bytes[kMostPayloads];
  Layout layout;
  uint8_t* workspace[kMostRanks];
  uint8_t* input[kMostRanks][kMostPayloads];
  Bf16* answers[kMostRanks];
  Bf16* sums[kMostRanks];
  int arrivals[kMostRanks];  // The rows that each rank should get.

  template <class T = uint8_t>
  __host__ __device__ T* at(int rank, int64_t offset) const {
    return reinterpret_cast<T*>(workspace[rank] + offset);
  }
  int64_t rows() const { return int64_t{c.ranks} * c.tokens; }
};

struct Mistakes {
  int routes, rows, sums;
};

void throw_if_failed(cudaError_t error, const char* call) {
  if (error != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(error));
}

class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() {
    for (void* block : blocks_) cudaFree(block);
  }

  template <class T = uint8_t>
  T* allocate(int64_t bytes) {
    void* block = nullptr;
    CHECK_CUDA(cudaMalloc(&block, bytes));
    blocks_.push_back(block);
    return static_cast<T*>(block);
  }

 private:
  std::vector<void*> blocks_;
};

__device__ void spin(int64_t cycles) {
  for (const auto start = clock64(); clock64() - start < cycles;) {
  }
}

__global__ void hold_stream() { spin(kHeadStartCycles); }

__global__ void note_sms(int* seen) {
  unsigned sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  seen[sm] = 1;
  spin(20'000);  // So that the grid spreads over every SM it may use.
}

// Whole numbers from -15 to 15, so that every sum is exact in any order.
__global__ void fill_answers(Bf16* answers, int64_t count, uint32_t seed) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint32_t hash = (uint32_t(i) + seed * 0x9e3779b9u) * 0x85ebca6bu;
    hash = (hash ^ hash >> 15) * 0xc2b2ae35u;
    answers[i] = Bf16(float(int((hash >> 8) % 31) - 15));
  }
}

// A block follows one token of one source to each rank that hosts one of its experts, and back.
__global__ void count_mistakes(World w, Operations operations, Mistakes* mistakes) {
  const int token = blockIdx.x, source = blockIdx.y;
  const int* ids = reinterpret_cast<const int*>(w.input[source][w.ids_payload]) + token * kTopK;
  const int* target_ranks = w.at<int>(source, w.layout.target_ranks) + token * kTopK;
  const int* target_slots = w.at<int>(source, w.layout.target_slots) + token * kTopK;
  const Bf16* terms[kTopK];
  int term_count = 0;
  for (int k = 0, hosts = 0; k < kTopK; ++k) {
    const int host = ids[k] / (kExperts / w.c.ranks);
    const bool is_first = !(hosts >> host & 1);  // A token goes to a rank once.
    hosts |= 1 << host;
    if (target_ranks[k] != (is_first ? host : -1)) atomicAdd(&mistakes->routes, 1);
    if (!is_first) continue;
    if (target_slots[k] < 0 || target_slots[k] >= w.c.tokens) {
      atomicAdd(&mistakes->routes, 1);
      continue;
    }
    const int64_t row = int64_t{source} * w.c.tokens + target_slots[k];
    terms[term_count++] = w.answers[host] + row * kHidden;
    for (int p = 0; p < w.payloads && (operations & kDispatch); ++p) {
      const uint8_t* sent = w.input[source][p] + token * w.token_bytes[p];
      const uint8_t* received = w.at(host, w.layout.received[p]) + row * w.token_bytes[p];
      for (int i = threadIdx.x; i < w.token_bytes[p]; i += blockDim.x) {
        if (received[i] != sent[i]) atomicAdd(&mistakes->rows, 1);
      }
    }
  }
  for (int i = threadIdx.x; i < kHidden && (operations & kCombine); i += blockDim.x) {
    float sum = 0;
    for (int k = 0; k < term_count; ++k) sum += float(terms[k][i]);
    if (!(sum == float(w.sums[source][token * kHidden + i]))) atomicAdd(&mistakes->sums, 1);
  }
}

Layout lay_out(const World& w) {
  const int per_rank = 4 * w.c.ranks;
  Layout layout{};
  layout.size = Layout::kSendCounters + per_rank;
  const auto reserve = [&](int64_t bytes, int64_t alignment) {
    const int64_t offset = (layout.size + alignment - 1) / alignment * alignment;
    layout.size = offset + bytes;
    return offset;
  };
  layout.receive_counters = reserve(2 * per_rank, 4);
  for (auto& flags : layout.dispatch_flags) flags = reserve(per_rank, 128);
  layout.target_ranks = reserve(kMostTokens * kTopK * 4, 128);
  layout.target_slots = reserve(kMostTokens * kTopK * 4, 128);
  for (int p = 0; p < w.payloads; ++p) layout.received[p] = reserve(w.rows() * w.token_bytes[p], p == 0 ? 256 : 128);
  layout.received_end = layout.size;
  for (auto& flags : layout.combine_flags) flags = reserve(per_rank, 128);
  layout.combine_input = reserve(w.rows() * kRowBytes, 256);
  return layout;
}

// `inputs` has each rank's payloads in turn, in host memory.
World make_world(const Case& c, const void* const* inputs, DeviceMemory& memory) {
  World w{c};
  w.payloads = 3 + c.fp8;
  w.ids_payload = 1 + c.fp8;
  w.token_bytes[0] = c.fp8 ? kHidden : kRowBytes;
  if (c.fp8) w.token_bytes[1] = kHidden / 128 * sizeof(float);
  w.token_bytes[w.ids_payload] = w.token_bytes[w.ids_payload + 1] = 4 * kTopK;
  w.layout = lay_out(w);
  for (int rank = 0; rank < c.ranks; ++rank, inputs += w.payloads) {
    w.workspace[rank] = memory.allocate(std::max<int64_t>(w.layout.size, 2 << 20));
    CHECK_CUDA(cudaMemset(w.workspace[rank], 0, w.layout.size));
    CHECK_CUDA(cudaMemset(w.at(rank, w.layout.receive_counters), 0xff, 8 * c.ranks));  // -1: not yet known.
    for (int p = 0; p < w.payloads; ++p) {
      w.input[rank][p] = memory.allocate(c.tokens * w.token_bytes[p]);
      CHECK_CUDA(cudaMemcpy(w.input[rank][p], inputs[p], c.tokens * w.token_bytes[p], cudaMemcpyHostToDevice));
    }
    w.answers[rank] =
        c.zero_copy ? w.at<Bf16>(rank, w.layout.combine_input) : memory.allocate<Bf16>(w.rows() * kRowBytes);
    w.sums[rank] = memory.allocate<Bf16>(c.tokens * kRowBytes);
    fill_answers<<<512, 256>>>(w.answers[rank], w.rows() * kHidden, rank + 1);
    const auto* ids = static_cast<const int*>(inputs[w.ids_payload]);
    for (int token = 0; token < c.tokens; ++token) {
      std::set<int> hosts;
      for (int k = 0; k < kTopK; ++k) hosts.insert(ids[token * kTopK + k] / (kExperts / c.ranks));
      for (const int host : hosts) ++w.arrivals[host];
    }
  }
  return w;
}

// The fields that dispatch and combine have in common.
template <class Params>
Params params_for(const World& w, int rank, cudaStream_t stream) {
  Params params{};
  params.ep_size = w.c.ranks;
  params.ep_rank = rank;
  params.top_k = kTopK;
  params.local_num_tokens = params.max_tokens_per_rank = w.c.tokens;
  params.flag_val = w.at<uint32_t>(rank, Layout::kRound);
  params.topk_target_ranks = w.at<int>(rank, w.layout.target_ranks);
  params.topk_target_indices = w.at<int>(rank, w.layout.target_slots);
  params.stream = stream;
  params.timeout_cycles = kTimeoutCycles;
  params.enable_pdl = true;
  return params;
}

// The launches of FlashInfer's moeA2ADispatchOp, and of moeA2ASanitizeExpertIdsOp, which marks the unused rows.
void dispatch(const World& w, int rank, cudaStream_t stream, int flag_set) {
  auto params = params_for<rival::MoeA2ADispatchParams>(w, rank, stream);
  params.num_experts = kExperts;
  params.token_selected_experts = reinterpret_cast<const int32_t*>(w.input[rank][w.ids_payload]);
  params.num_payloads = w.payloads;
  for (int p = 0; p < w.payloads; ++p) params.payloads[p] = {w.input[rank][p], 1, w.token_bytes[p]};
  params.local_token_counter = w.at<int>(rank, Layout::kTokenCounter);
  params.send_counters = w.at<int>(rank, Layout::kSendCounters);
  for (int peer = 0; peer < w.c.ranks; ++peer) {
    params.recv_counters[peer] = w.at<int>(peer, w.layout.receive_counters);
    params.completion_flags[peer] = w.at<uint32_t>(peer, w.layout.dispatch_flags[flag_set]);
    for (int p = 0; p < w.payloads; ++p) params.recv_buffers[peer][p] = w.at(peer, w.layout.received[p]);
  }
  rival::moe_a2a_prepare_dispatch_launch(params);
  rival::moe_a2a_dispatch_launch(params);
  rival::moe_a2a_sanitize_expert_ids_launch(w.at<int32_t>(rank, w.layout.received[w.ids_payload]),
                                            params.recv_counters[rank], params.flag_val, kNoExpert, w.c.ranks,
                                            w.c.tokens, kTopK, stream, params.enable_pdl);
}

// The launches of FlashInfer's moeA2ACombineOp.
void combine(const World& w, int rank, cudaStream_t stream, int flag_set) {
  auto params = params_for<rival::MoeA2ACombineParams>(w, rank, stream);
  params.source_payload = w.answers[rank];
  params.output_data = w.sums[rank];
  params.elements_per_token = kHidden;
  params.dtype = tensorrt_llm::DataType::kBF16;
  params.use_low_precision = false;
  params.source_stride_per_token = params.reduce_stride_per_token = kRowBytes;
  params.workspace_stride_per_token = params.wire_bytes_per_token = kRowBytes;
  params.prepare_num_tokens = w.c.zero_copy ? 0 : w.rows();  // The rows to copy into the workspace first.
  params.recv_counters = w.at<int>(rank, w.layout.receive_counters);
  for (int peer = 0; peer < w.c.ranks; ++peer) {
    params.completion_flags[peer] = w.at<uint32_t>(peer, w.layout.combine_flags[flag_set]);
    params.combine_input_buffers[peer] = w.at(peer, w.layout.combine_input);
  }
  rival::moe_a2a_prepare_combine_launch(params);
  rival::moe_a2a_combine_launch(params);
}

// The graph is uploaded too: doing that at its first launch could wait for a rank that is waiting for this one.
template <class Work>
cudaGraphExec_t capture(cudaStream_t stream, const Work& work) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  work();
  CHECK_CUDA(cudaStreamEndCapture(stream, &graph));
  CHECK_CUDA(cudaGraphInstantiate(&executable, graph, 0));
  CHECK_CUDA(cudaGraphUpload(executable, stream));
  CHECK_CUDA(cudaGraphDestroy(graph));
  return executable;
}

void synchronize(const Streams& streams) {
  for (const auto stream : streams) CHECK_CUDA(cudaStreamSynchronize(stream));
  CHECK_CUDA(cudaDeviceSynchronize());
}

// The combine's blocks all spin, and 8 ranks' do not fit on the GPU together: ranks that shared SMs could deadlock.
void check_partitions(const Streams& streams, int sms_each, DeviceMemory& memory) {
  std::array<int, kMostSms> seen;
  int* seen_on_gpu = memory.allocate<int>(sizeof seen);
  std::set<int> used;
  for (const auto stream : streams) {
    CHECK_CUDA(cudaMemset(seen_on_gpu, 0, sizeof seen));
    CHECK_CUDA(cudaDeviceSynchronize());
    const auto graph = capture(stream, [&] { note_sms<<<2048, 256, 0, stream>>>(seen_on_gpu); });
    CHECK_CUDA(cudaGraphLaunch(graph, stream));
    CHECK_CUDA(cudaStreamSynchronize(stream));
    CHECK_CUDA(cudaGraphExecDestroy(graph));
    CHECK_CUDA(cudaMemcpy(seen.data(), seen_on_gpu, sizeof seen, cudaMemcpyDeviceToHost));
    for (int sm = 0; sm < kMostSms; ++sm) {
      if (seen[sm] && !used.insert(sm).second) throw std::runtime_error("two ranks' streams share an SM");
    }
  }
  if (used.size() != streams.size() * sms_each) {
    throw std::runtime_error("the ranks' streams reach " + std::to_string(used.size()) + " SMs, not " +
                             std::to_string(sms_each) + " each");
  }
}

// So that only the timed graphs can make the check pass.
void spoil_outputs(const World& w, int rank, Operations operations) {
  const Layout& layout = w.layout;
  if (operations & kDispatch) {
    CHECK_CUDA(cudaMemset(w.at(rank, layout.received[0]), 0x55, layout.received_end - layout.received[0]));
  }
  if (!w.c.zero_copy) CHECK_CUDA(cudaMemset(w.at(rank, layout.combine_input), 0x7f, w.rows() * kRowBytes));
  CHECK_CUDA(cudaMemset(w.sums[rank], 0xff, w.c.tokens * kRowBytes));
}

// Combines in a row alternate between the banks of counts. A dispatch leaves -1 in one, so half would copy nothing.
void fill_both_banks(const World& w, int rank) {
  const int ranks = w.c.ranks;
  int* counts_on_gpu = w.at<int>(rank, w.layout.receive_counters);
  int counts[2 * kMostRanks];
  CHECK_CUDA(cudaMemcpy(counts, counts_on_gpu, 8 * ranks, cudaMemcpyDeviceToHost));
  for (int i = 0; i < ranks; ++i) counts[i] = counts[ranks + i] = std::max(counts[i], counts[ranks + i]);
  CHECK_CUDA(cudaMemcpy(counts_on_gpu, counts, 8 * ranks, cudaMemcpyHostToDevice));
}

template <size_t kCount>
double median(std::array<float, kCount> values) {
  std::sort(values.begin(), values.end());
  return values[kCount / 2];
}

// As _Replay.seconds in gpu_timing.py: the streams are held while the host queues all replays.
double seconds_of_step(const Streams& streams, const std::vector<cudaGraphExec_t>& graphs) {
  std::array<cudaEvent_t, kReplays + 1> marks;
  for (auto& mark : marks) CHECK_CUDA(cudaEventCreate(&mark));
  const auto launch = [&] {
    for (size_t rank = 0; rank < graphs.size(); ++rank) CHECK_CUDA(cudaGraphLaunch(graphs[rank], streams[rank]));
  };
  for (const auto stream : streams) hold_stream<<<1, 1, 0, stream>>>();
  CHECK_CUDA(cudaGetLastError());
  launch();
  for (const auto mark : marks) {
    launch();
    CHECK_CUDA(cudaEventRecord(mark, streams[0]));
  }
  synchronize(streams);
  std::array<float, kReplays> milliseconds;
  for (int i = 0; i < kReplays; ++i) CHECK_CUDA(cudaEventElapsedTime(&milliseconds[i], marks[i], marks[i + 1]));
  for (const auto mark : marks) CHECK_CUDA(cudaEventDestroy(mark));
  return median(milliseconds) / 1e3 / kSteps;
}

void check_results(const World& w, Operations operations, Mistakes* mistakes_on_gpu) {
  count_mistakes<<<dim3(w.c.tokens, w.c.ranks), 256>>>(w, operations, mistakes_on_gpu);
  CHECK_CUDA(cudaGetLastError());
  Mistakes mistakes;
  CHECK_CUDA(cudaMemcpy(&mistakes, mistakes_on_gpu, sizeof mistakes, cudaMemcpyDeviceToHost));
  if (mistakes.routes) throw std::runtime_error("its routes are wrong");
  if (mistakes.rows) throw std::runtime_error("its dispatched rows are wrong");
  if (mistakes.sums) throw std::runtime_error("its sums are wrong");
  for (int rank = 0; rank < w.c.ranks; ++rank) {
    std::vector<int> ids(w.rows() * kTopK);
    CHECK_CUDA(
        cudaMemcpy(ids.data(), w.at(rank, w.layout.received[w.ids_payload]), 4 * ids.size(), cudaMemcpyDeviceToHost));
    if (std::count(ids.begin(), ids.end(), kNoExpert) != (w.rows() - w.arrivals[rank]) * kTopK) {
      throw std::runtime_error("its unused rows are marked wrongly");
    }
  }
}

double time_and_check(const World& w, const Streams& streams, Operations operations, Mistakes* mistakes_on_gpu) {
  for (int rank = 0; rank < w.c.ranks; ++rank) {
    spoil_outputs(w, rank, operations);
    if (operations == kCombine) fill_both_banks(w, rank);
  }
  CHECK_CUDA(cudaMemset(mistakes_on_gpu, 0, sizeof(Mistakes)));
  synchronize(streams);
  std::vector<cudaGraphExec_t> graphs;
  for (int rank = 0; rank < w.c.ranks; ++rank) {
    graphs.push_back(capture(streams[rank], [&] {
      for (int step = 0; step < kSteps; ++step) {
        // A rank waits for a flag to equal its round, and relies on dispatch and combine alternating. With one of them
        // in a row, a fast peer could overwrite the flag before it is seen, so those take two sets of flags in turn.
        const int flag_set = operations == kPair ? 0 : step % 2;
        if (operations & kDispatch) dispatch(w, rank, streams[rank], flag_set);
        if (operations & kCombine) combine(w, rank, streams[rank], flag_set);
      }
    }));
  }
  synchronize(streams);
  std::array<float, kRuns> runs;
  for (auto& run : runs) run = seconds_of_step(streams, graphs);
  for (const auto graph : graphs) CHECK_CUDA(cudaGraphExecDestroy(graph));
  check_results(w, operations, mistakes_on_gpu);
  return median(runs);
}

}  // namespace

// Writes the seconds of a pair, a dispatch and a combine. Returns null, or what went wrong.
extern "C" const char* time_flashinfer(const Case* c, const cudaStream_t* rank_streams, const void* const* inputs,
                                       double* seconds) {
  static std::string failure;
  try {
    if (c->ranks > kMostRanks || c->tokens > kMostTokens) throw std::runtime_error("too many ranks or tokens");
    CHECK_CUDA(cudaFree(nullptr));  // Starts this library's own copy of the CUDA runtime.
    const Streams streams(rank_streams, rank_streams + c->ranks);
    DeviceMemory memory;
    if (c->ranks > 1) check_partitions(streams, c->sms, memory);
    const World world = make_world(*c, inputs, memory);
    auto* mistakes = memory.allocate<Mistakes>(sizeof(Mistakes));
    // In this order, since the combines use the routes that the pairs leave.
    seconds[0] = time_and_check(world, streams, kPair, mistakes);
    seconds[2] = time_and_check(world, streams, kCombine, mistakes);
    seconds[1] = time_and_check(world, streams, kDispatch, mistakes);
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}
