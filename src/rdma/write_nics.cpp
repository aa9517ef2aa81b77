#include "rdma/write_nics.h"

#include "net/addresses.h"

namespace tensorferry::detail {
namespace {

// Nothing tells the host that a kernel has rung, so the thread spins for longer than a layer of a model takes.
constexpr auto kSpinForDoorbells = 5ms;
// A thread that naps for 1 ms takes almost 1% of a core. With this much for each NIC, all together wake half as often.
constexpr auto kIdleNapPerNic = 2ms;

std::string tcp_address_for(const Config& config) {
  const std::string bound = address_to_bind(config.bind);
  const std::string address = is_wildcard(bound) ? outward_address() : bound;
  return address.empty() ? "127.0.0.1" : address;
}

}  // namespace

WriteNic::WriteNic(RdmaNic nic, const RdmaLibrary& nic_library, Gpu* nic_gpu, const Log& log, Clock::duration idle_nap)
    : library(nic_library),
      gpu(nic_gpu),
      loop(log, "tf-link", kSpinForDoorbells, idle_nap),
      worker(std::make_shared<RdmaWorker>(loop, std::move(nic), library)) {
  loop.call([this] { worker->open(); });
}

rdma::Registration WriteNic::register_memory(uint64_t address, uint64_t length, bool is_vram) const {
  const RdmaNic& nic = worker->nic();
  if (!is_vram) {
    if (nic.pins_memory) require_lockable(length, "a device link");
    return nic.context->register_memory(reinterpret_cast<void*>(address), length, false);
  }
  const ErrorKind no_gpu_direct{ErrorCode::NoPath, Reason::NoGpuDirect};
  if (const std::string reason = nic.context->why_no_vram(); !reason.empty()) fail(no_gpu_direct, "{}", reason);
  gpu->start_callback_thread();  // Or UCX aborts if it cannot be started later.
  rdma::Registration made;
  gpu->within_context([&] { made = nic.context->register_memory(reinterpret_cast<void*>(address), length, true); });
  const rdma::RegisteredMemory* memory = made.get();
  rdma::Registration registration(memory, [made = std::move(made), owner = gpu](const auto* /*memory*/) mutable {
    ignore_error([&] { owner->within_context([&made] { made.reset(); }); });
  });
  if (!registration->is_on_nic) fail(no_gpu_direct, "{} finds that the NIC cannot reach VRAM", library.name);
  return registration;
}

void WriteNic::wake() {
  // The nap ends by itself, so a lack of memory costs only time.
  ignore_error([this] { loop.post([] {}); });
}

WriteNics::WriteNics(const Config& config, const RdmaLibrary& library, Gpu* gpu, const Log& log, Use use)
    : library_(library),
      gpu_(gpu),
      log_(log),
      nics_(library.start_nics({config, gpu != nullptr ? std::vector{gpu} : std::vector<Gpu*>(),
                                tcp_address_for(config), rdma::Access::Writes})),
      idle_nap_(use == Use::All ? kIdleNapPerNic * std::ssize(nics_) : Loop::kLongestNap),
      running_(nics_.size()) {}

WriteNic& WriteNics::choose(uint64_t number) {
  const size_t index = number % nics_.size();
  if (!running_[index]) {
    require_room_to_start(library_.name);
    running_[index] = std::make_unique<WriteNic>(nics_[index], library_, gpu_, log_, idle_nap_);
  }
  return *running_[index];
}

}  // namespace tensorferry::detail
