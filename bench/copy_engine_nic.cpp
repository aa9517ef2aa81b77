// Takes the place of the UCX plugin, for moe_links.py. Its "NIC" is the copy engines of GPU 0, and its peers are in the
// same process, so an address needs no key.
#include <cuda.h>

#include <deque>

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
    CUcontext context = nullptr;
    check(cuDevicePrimaryCtxRetain(&context, 0), "get the GPU's context");
    check(cuCtxPushCurrent(context), "use the GPU's context");
  }
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope() {
    CUcontext context = nullptr;
    cuCtxPopCurrent(&context);
  }
};

// Its copies run in order on one stream, as a NIC sends one message at a time.
class CopyWorker final : public rdma::Worker {
 public:
  CopyWorker() {
    const GpuScope scope;
    check(cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, 0), "make a stream");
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

  void after_copies(Completion done) {
    if (spare_events_.empty())
      check(cuEventCreate(&spare_events_.emplace_back(), CU_EVENT_DISABLE_TIMING), "make an event");
    check(cuEventRecord(spare_events_.back(), stream_), "record an event");
    running_.emplace_back(spare_events_.back(), std::move(done));
    spare_events_.pop_back();
  }

  std::unique_ptr<rdma::Endpoint> make_endpoint(std::function<void(const Error&)> on_failure) override;

  bool progress() override {
    if (running_.empty() || cuEventQuery(running_.front().first) != CUDA_SUCCESS) return false;
    finish_oldest();
    return true;
  }

  bool has_operations() const override { return !running_.empty(); }
  bool arm() override { return true; }
  int descriptor() const override { return -1; }
  bool misses_events() const override { return false; }

 private:
  void finish_oldest() {
    const auto [event, done] = std::move(running_.front());
    running_.pop_front();
    spare_events_.push_back(event);
    done(std::nullopt);
  }

  CUstream stream_ = nullptr;
  std::deque<std::pair<CUevent, Completion>> running_;
  std::vector<CUevent> spare_events_;
};

class CopyEndpoint final : public rdma::Endpoint {
 public:
  explicit CopyEndpoint(CopyWorker& worker) : worker_(worker) {}

  void write(std::span<const rdma::Write> writes, Completion done) override {
    for (const rdma::Write& each : writes) worker_.copy(each.destination, each.source, each.length);
    worker_.after_copies(std::move(done));
  }

  void read(const rdma::ReadBatch& batch, Completion done) override {
    for (const rdma::Read& each : batch.reads) worker_.copy(each.destination, each.source, each.length);
    worker_.after_copies(std::move(done));
  }

  void send(const rdma::Label& /*label*/, rdma::SharedBytes /*bytes*/, Completion /*done*/) override {
    fail(ErrorCode::NoPath, "the copy engines carry no messages");
  }

  std::string address() const override { return std::to_string(reinterpret_cast<uintptr_t>(this)); }
  void connect(const std::string& /*peer_address*/) override {}
  uint32_t add_key(std::string_view /*key*/) override { return 0; }
  void when_closed(Completion closed) override { worker_.after_copies(std::move(closed)); }
  std::vector<rdma::Lane> lanes() const override { return {{"copy_engine", "cuda", rdma::Lane::Kind::Rdma}}; }
  const void* handle() const override { return this; }

 private:
  CopyWorker& worker_;
};

std::unique_ptr<rdma::Endpoint> CopyWorker::make_endpoint(std::function<void(const Error&)> /*on_failure*/) {
  return std::make_unique<CopyEndpoint>(*this);
}

class CopyContext final : public rdma::Context {
 public:
  std::unique_ptr<rdma::Worker> make_worker(std::function<void(rdma::Arrival)> /*on_arrival*/) override {
    return std::make_unique<CopyWorker>();
  }

  // A copy from memory that is not pinned would wait for the stream.
  rdma::Registration register_memory(void* address, size_t length, bool vram) override {
    const GpuScope scope;
    if (!vram) check(cuMemHostRegister(address, length, 0), "pin memory");
    return {new rdma::RegisteredMemory{address, "", true}, [vram](const rdma::RegisteredMemory* memory) {
              const GpuScope at_release;
              if (!vram) cuMemHostUnregister(memory->handle);
              delete memory;
            }};
  }

  std::string why_no_vram() const override { return ""; }
  bool has_device(std::string_view /*name*/) const override { return false; }
  std::string origin() const override { return "the GPU's copy engines"; }
};

MaybeError open_context(const ucx::Options& /*options*/, std::shared_ptr<rdma::Context>& context) {
  return error_from([&] { context = std::make_shared<CopyContext>(); });
}

MaybeError find_nothing(const std::string& /*library*/, rdma::Installation& /*found*/) { return std::nullopt; }

}  // namespace
}  // namespace tensorferry::detail

extern "C" __attribute__((visibility("default"))) const tensorferry::detail::ucx::Plugin tensorferry_ucx_open_5{
    tensorferry::detail::open_context, tensorferry::detail::find_nothing};
