// Takes the place of the UCX plugin, so that network links can run on a real GPU without a NIC. Its "NIC" is the copy
// engines of GPU 0, and its peers are in the same process.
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

// Its copies run in order on one stream, as a NIC sends one message at a time.
class CopyWorker final : public rdma::Worker {
 public:
  explicit CopyWorker(std::function<void(rdma::Arrival)> on_arrival) : on_arrival_(std::move(on_arrival)) {
    const GpuScope scope;
    check(cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, 0), "make a stream");
    const std::unique_lock lock(fabric().mutex);
    fabric().streams.insert(stream_);
  }

  ~CopyWorker() override {
    const GpuScope scope;
    cuStreamSynchronize(stream_);
    while (!running_.empty()) finish_oldest();
    for (CUevent event : spare_events_) cuEventDestroy(event);
  }

  void copy(uint64_t destination, uint64_t source, uint64_t length) {
    check(cuMemcpyAsync(destination, source, length, stream_), "start a copy");
  }

  void after_copies(Completion done, MaybeError outcome = std::nullopt) {
    if (spare_events_.empty())
      check(cuEventCreate(&spare_events_.emplace_back(), CU_EVENT_DISABLE_TIMING), "make an event");
    check(cuEventRecord(spare_events_.back(), stream_), "record an event");
    running_.push_back({spare_events_.back(), std::move(done), std::move(outcome)});
    spare_events_.pop_back();
  }

  // With the fabric's lock.
  void deliver(rdma::Arrival arrival) {
    arrivals_.push_back(std::move(arrival));
    has_arrivals_ = true;
  }

  std::unique_ptr<rdma::Endpoint> make_endpoint(std::function<void(const Error&)> on_failure) override;

  bool progress() override {
    if (has_arrivals_) {
      for (rdma::Arrival& each : take_arrivals()) on_arrival_(std::move(each));
      return true;
    }
    if (running_.empty()) return false;
    const GpuScope scope;
    if (cuEventQuery(running_.front().event) != CUDA_SUCCESS) return false;
    finish_oldest();
    return true;
  }

  bool has_operations() const override { return !running_.empty(); }
  bool arm() override { return true; }
  int descriptor() const override { return -1; }
  bool misses_events() const override { return true; }

 private:
  struct Running {
    CUevent event;
    Completion done;
    MaybeError outcome;
  };

  std::vector<rdma::Arrival> take_arrivals() {
    const std::unique_lock lock(fabric().mutex);
    has_arrivals_ = false;
    return std::exchange(arrivals_, {});
  }

  void finish_oldest() {
    const Running oldest = std::move(running_.front());
    running_.pop_front();
    spare_events_.push_back(oldest.event);
    oldest.done(oldest.outcome);
  }

  const std::function<void(rdma::Arrival)> on_arrival_;
  CUstream stream_ = nullptr;
  std::deque<Running> running_;
  std::vector<CUevent> spare_events_;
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
    if (std::ranges::any_of(writes, &rdma::Write::adds)) fail(ErrorCode::NoPath, "the copy engines cannot add");
    copy(writes, keys_, std::move(done));
  }

  void read(const rdma::ReadBatch& batch, Completion done) override { copy(batch.reads, batch.keys, std::move(done)); }

  void send(const rdma::Label& label, rdma::SharedBytes bytes, Completion done) override {
    const GpuScope scope;
    const std::unique_lock lock(fabric().mutex);
    if (const auto peer = fabric().endpoints.find(peer_address_); peer != fabric().endpoints.end())
      peer->second.first->deliver({label, bytes ? *bytes : "", peer->second.second});
    worker_.after_copies(std::move(done));
  }

  uint32_t add_key(std::string_view key) override {
    keys_.emplace_back(key);
    return static_cast<uint32_t>(keys_.size() - 1);
  }

  void when_closed(Completion closed) override {
    const GpuScope scope;
    worker_.after_copies(std::move(closed));
  }

  std::string address() const override { return address_; }
  void connect(const std::string& peer_address) override { peer_address_ = peer_address; }
  std::vector<rdma::Lane> lanes() const override { return {{"copy_engine", "cuda", rdma::Lane::Kind::Rdma}}; }
  const void* handle() const override { return this; }

 private:
  void copy(const auto& operations, const auto& keys, Completion done) {
    const GpuScope scope;
    const std::shared_lock lock(fabric().mutex);
    for (const auto& each : operations) {
      if (!fabric().keys.contains(keys[each.key]))
        return worker_.after_copies(std::move(done), Error(ErrorCode::PeerLost, "the key has ended"));
      worker_.copy(each.destination, each.source, each.length);
    }
    worker_.after_copies(std::move(done));
  }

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
