// Takes the place of the UCX plugin, so that network links can run on a real GPU without a NIC. Its "NIC" is CUDA's
// asynchronous copies on GPU 0, and its peers are in the same process. It needs CUDA 13.
//
// CUDA copies within one GPU by a kernel, not by a copy engine, so the ranks must leave an SM free while they wait.
#include <cuda.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "transports/ucx/plugin.h"

namespace tensorferry::detail {
namespace {

void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) fail(ErrorCode::System, "cannot {}: CUDA error {}", action, static_cast<int>(result));
}

// Some calls come on a thread that has no context.
class GpuScope {
 public:
  GpuScope() {
    static CUcontext context = [] {
      CUcontext retained = nullptr;
      check(cuDevicePrimaryCtxRetain(&retained, 0), "get the GPU's context");
      return retained;
    }();
    check(cuCtxPushCurrent(context), "use the GPU's context");
  }
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope() {
    CUcontext context = nullptr;
    cuCtxPopCurrent(&context);
  }
};

class CopyWorker;

// What all workers share. Copies start under a shared lock, so none starts after its key has ended.
struct Fabric {
  std::shared_mutex mutex;
  uint64_t next_name = 0;
  std::set<std::string, std::less<>> keys;
  std::map<std::string, std::pair<CopyWorker*, const void*>> endpoints;  // The worker and the handle, by address.
  std::set<CUstream> streams;

  std::string new_name() { return std::to_string(next_name++); }
};

Fabric& fabric() {
  static Fabric& only = *new Fabric;  // Never destroyed, since agents may outlast it at exit.
  return only;
}

struct Copy {
  uint64_t destination;
  uint64_t source;
  uint64_t length;
  std::string key;
  bool is_signal;  // A word from DRAM, which a NIC would send inline.
};

struct Operation {
  Completion done;
  std::vector<Copy> copies = {};
  MaybeError failure = std::nullopt;
};

// Copies in any order, and then stores of words in their order.
class Batch {
 public:
  void add(const Copy& copy) {
    if (copy.is_signal) return store(copy.destination, *reinterpret_cast<const uint64_t*>(copy.source));
    destinations_.push_back(copy.destination);
    sources_.push_back(copy.source);
    lengths_.push_back(copy.length);
  }

  void store(uint64_t address, uint64_t value) {
    auto& write = stores_.emplace_back().writeValue;
    write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
    write.address = address;
    write.value64 = value;
  }

  void start(CUstream stream) {
    CUmemcpyAttributes attributes{};
    attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    size_t first = 0;
    if (!lengths_.empty()) {
      check(cuMemcpyBatchAsync(destinations_.data(), sources_.data(), lengths_.data(), lengths_.size(), &attributes,
                               &first, 1, stream),
            "start copies");
    }
    check(cuStreamBatchMemOp(stream, stores_.size(), stores_.data(), 0), "store words");
  }

 private:
  std::vector<CUdeviceptr> destinations_;
  std::vector<CUdeviceptr> sources_;
  std::vector<size_t> lengths_;
  std::vector<CUstreamBatchMemOpParams> stores_;
};

// Its copies run in order on one stream, as a NIC sends one message at a time. A CUDA call takes microseconds under a
// lock that all ranks share, so it starts all that was posted since its last turn together.
class CopyWorker final : public rdma::Worker {
 public:
  explicit CopyWorker(std::function<void(rdma::Arrival)> on_arrival) : on_arrival_(std::move(on_arrival)) {
    const GpuScope scope;
    check(cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, 0), "make a stream");
    // Neither is released, which would wait for the ranks' kernels.
    check(cuMemHostAlloc(reinterpret_cast<void**>(&finished_), sizeof *finished_, 0), "allocate a word");
    *finished_ = 0;
    const std::unique_lock lock(fabric().mutex);
    fabric().streams.insert(stream_);
  }

  ~CopyWorker() override {
    while (has_operations()) progress();
  }

  void post(Operation operation) { posted_.push_back(std::move(operation)); }

  // With the fabric's lock.
  void deliver(rdma::Arrival arrival) {
    arrivals_.push_back(std::move(arrival));
    has_arrivals_ = true;
  }

  std::unique_ptr<rdma::Endpoint> make_endpoint(std::function<void(const Error&)> on_failure) override;

  bool progress() override {
    bool is_busy = has_arrivals_;
    if (has_arrivals_) {
      for (rdma::Arrival& each : take_arrivals()) on_arrival_(std::move(each));
    }
    const uint64_t finished = std::atomic_ref(*finished_).load(std::memory_order_acquire);
    for (; started_ - running_.size() < finished; is_busy = true) {
      const Operation oldest = std::move(running_.front());
      running_.pop_front();
      oldest.done(oldest.failure);
    }
    if (posted_.empty()) return is_busy;
    start_posted();
    return true;
  }

  bool has_operations() const override { return !posted_.empty() || !running_.empty(); }
  bool arm() override { return true; }
  int descriptor() const override { return -1; }
  bool misses_events() const override { return true; }

 private:
  std::vector<rdma::Arrival> take_arrivals() {
    const std::unique_lock lock(fabric().mutex);
    has_arrivals_ = false;
    return std::exchange(arrivals_, {});
  }

  void start_posted() {
    const GpuScope scope;
    const std::shared_lock lock(fabric().mutex);
    Batch batch;
    for (Operation& operation : std::exchange(posted_, {})) {
      for (const Copy& copy : operation.copies) {
        if (!fabric().keys.contains(copy.key)) operation.failure = Error(ErrorCode::PeerLost, "the key has ended");
        if (!operation.failure) batch.add(copy);
      }
      running_.push_back(std::move(operation));
      ++started_;
    }
    batch.store(reinterpret_cast<uint64_t>(finished_), started_);
    batch.start(stream_);
  }

  const std::function<void(rdma::Arrival)> on_arrival_;
  CUstream stream_ = nullptr;
  std::vector<Operation> posted_;
  std::deque<Operation> running_;
  uint64_t started_ = 0;
  uint64_t* finished_ = nullptr;  // The stream stores here how many operations it has finished.
  std::vector<rdma::Arrival> arrivals_;
  std::atomic<bool> has_arrivals_{false};
};

class CopyEndpoint final : public rdma::Endpoint {
 public:
  explicit CopyEndpoint(CopyWorker& worker) : worker_(worker) {
    const std::unique_lock lock(fabric().mutex);
    address_ = fabric().new_name();
    fabric().endpoints[address_] = {&worker, this};
  }

  ~CopyEndpoint() override {
    const std::unique_lock lock(fabric().mutex);
    fabric().endpoints.erase(address_);
  }

  void write(std::span<const rdma::Write> writes, Completion done) override {
    Operation operation{std::move(done)};
    for (const rdma::Write& each : writes) {
      if (each.adds) fail(ErrorCode::NoPath, "the copy engines cannot add");
      const bool is_signal = !each.from_vram && each.length == sizeof(uint64_t) && each.destination % each.length == 0;
      operation.copies.push_back({each.destination, each.source, each.length, keys_[each.key], is_signal});
    }
    worker_.post(std::move(operation));
  }

  void read(const rdma::ReadBatch& batch, Completion done) override {
    Operation operation{std::move(done)};
    for (const rdma::Read& each : batch.reads)
      operation.copies.push_back(
          {each.destination, each.source, each.length, std::string(batch.keys[each.key]), false});
    worker_.post(std::move(operation));
  }

  void send(const rdma::Label& label, rdma::SharedBytes bytes, Completion done) override {
    const std::unique_lock lock(fabric().mutex);
    if (const auto peer = fabric().endpoints.find(peer_address_); peer != fabric().endpoints.end())
      peer->second.first->deliver({label, bytes ? *bytes : "", peer->second.second});
    worker_.post({std::move(done)});
  }

  uint32_t add_key(std::string_view key) override {
    keys_.emplace_back(key);
    return static_cast<uint32_t>(keys_.size() - 1);
  }

  void when_closed(Completion closed) override { worker_.post({std::move(closed)}); }
  std::string address() const override { return address_; }
  void connect(const std::string& peer_address) override { peer_address_ = peer_address; }
  std::vector<rdma::Lane> lanes() const override { return {{"copy_engine", "cuda", rdma::Lane::Kind::Rdma}}; }
  const void* handle() const override { return this; }

 private:
  CopyWorker& worker_;
  std::string address_;
  std::string peer_address_;
  std::vector<std::string> keys_;
};

std::unique_ptr<rdma::Endpoint> CopyWorker::make_endpoint(std::function<void(const Error&)> /*on_failure*/) {
  return std::make_unique<CopyEndpoint>(*this);
}

class CopyContext final : public rdma::Context {
 public:
  std::unique_ptr<rdma::Worker> make_worker(std::function<void(rdma::Arrival)> on_arrival) override {
    return std::make_unique<CopyWorker>(std::move(on_arrival));
  }

  rdma::Registration register_memory(void* address, size_t length, bool vram) override {
    const GpuScope scope;
    // A copy into DRAM that is not pinned would wait for the stream. This fails for DRAM that already is.
    const bool has_pinned = !vram && cuMemHostRegister(address, length, 0) == CUDA_SUCCESS;
    const std::unique_lock lock(fabric().mutex);
    return {new rdma::RegisteredMemory{address, *fabric().keys.insert(fabric().new_name()).first, true},
            [has_pinned](const rdma::RegisteredMemory* memory) {
              const GpuScope at_release;
              end_key(memory->key);
              if (has_pinned) cuMemHostUnregister(memory->handle);
              delete memory;
            }};
  }

  std::string why_no_vram() const override { return ""; }
  bool has_device(std::string_view /*name*/) const override { return false; }
  std::string origin() const override { return "the GPU's copy engines"; }

 private:
  // After this no copy reaches the memory any more.
  static void end_key(const std::string& key) {
    const std::unique_lock lock(fabric().mutex);
    fabric().keys.erase(key);
    for (CUstream stream : fabric().streams) cuStreamSynchronize(stream);
  }
};

MaybeError open_context(const ucx::Options& /*options*/, std::shared_ptr<rdma::Context>& context) {
  return error_from([&] { context = std::make_shared<CopyContext>(); });
}

MaybeError find_nothing(const std::string& /*library*/, rdma::Installation& /*found*/) { return std::nullopt; }

}  // namespace
}  // namespace tensorferry::detail

extern "C" __attribute__((visibility("default"))) const tensorferry::detail::ucx::Plugin tensorferry_ucx_open_5{
    tensorferry::detail::open_context, tensorferry::detail::find_nothing};
