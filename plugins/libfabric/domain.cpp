#include "domain.h"

#include <dlfcn.h>
#include <sys/random.h>
#include <sys/uio.h>

#include "worker.h"

namespace tensorferry::detail::libfabric {
namespace {

// One packet of EFA, whose MTU is a little larger. efa-direct sends no longer message, whatever max_msg_size says.
constexpr size_t kEfaFragmentBytes = size_t{8} << 10;
constexpr size_t kTcpFragmentBytes = size_t{64} << 10;
// Powers of two above what an endpoint posts. The fabric efa sizes each endpoint's own buffers by them.
constexpr size_t kSendQueue = 2 * Domain::kMostOneSided;
constexpr size_t kReceiveQueue = 8 * Domain::kMostBuffers;
// EFA cannot report more than its queue holds. tcp, whose endpoints share one, keeps the excess in a list.
constexpr size_t kCompletionQueue = 2 * kSendQueue;

// The core registers VRAM in its GPU's context.
int current_cuda_device() {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto get_device =
      reinterpret_cast<int (*)(int*)>(driver != nullptr ? dlsym(driver, "cuCtxGetDevice") : nullptr);
  int device = 0;
  if (get_device == nullptr || get_device(&device) != 0)
    fail({ErrorCode::System, Reason::RegistrationRefused}, "cannot tell libfabric which GPU holds the memory");
  return device;
}

int forbid(fid_ep& endpoint, int option) {
  const bool is_permitted = false;
  return fi_setopt(&endpoint.fid, FI_OPT_ENDPOINT, option, &is_permitted, sizeof is_permitted);
}

}  // namespace

uint64_t random_word() {
  uint64_t word = 0;
  check_system(getrandom(&word, sizeof word, 0), "get random bytes");
  return word;
}

Domain::Domain(const Library& calls, Offer chosen, Access access)
    : library(calls), offer(std::move(chosen)), writes_(access == Access::Writes) {
  fi_info* info = offer.info.get();
  info->tx_attr->size = std::min(info->tx_attr->size, kSendQueue);
  info->rx_attr->size = std::min(info->rx_attr->size, kReceiveQueue);
  fabric_ = open_object<fid_fabric>(library, "open its fabric",
                                    [&](auto** made) { return library.fi_fabric(info->fabric_attr, made, nullptr); });
  domain_ = open_object<fid_domain>(library, "open the device",
                                    [&](auto** made) { return fi_domain(fabric(), info, made, nullptr); });
  // shm reads the owner's memory by itself, which closing the owner's endpoint would not stop.
  lane_ = {offer.protocol, offer.device.name,
           offer.provider == Provider::Tcp ? Lane::Kind::SlowWithReads : Lane::Kind::Messages};
  if (offer.provider == Provider::Efa) examine_card();
}

// The fabric efa hides both lacks by copying in software, so it is asked.
void Domain::examine_card() {
  const Owned<fid_ep> trial = open_endpoint();
  bool is_emulated = true;
  size_t length = sizeof is_emulated;
  library.check(
      fi_getopt(&trial->fid, FI_OPT_ENDPOINT, writes_ ? kEfaEmulatedWrite : kEfaEmulatedRead, &is_emulated, &length),
      "tell whether the card has RDMA");
  if (is_emulated) {
    lane_.transport += "-messages";
  } else {
    lane_.kind = Lane::Kind::Rdma;
  }
  if ((offer.info->caps & FI_HMEM) == 0) {
    why_no_vram_ = "libfabric was built without CUDA, or the card cannot reach VRAM";
  } else {
    why_no_vram_ = forbid(*trial, kCudaApiPermitted) == 0 ? "" : "libfabric finds that the card cannot reach VRAM";
  }
}

size_t Domain::fragment_bytes() const {
  const size_t most = offer.info->ep_attr->max_msg_size;
  if (offer.provider == Provider::Efa) return std::min(most, kEfaFragmentBytes);
  // shm's receiver takes a longer message from the sender's buffer, even after the sender has closed and freed it.
  return std::min(most, offer.provider == Provider::Tcp ? kTcpFragmentBytes : offer.info->tx_attr->inject_size);
}

Owned<fid_ep> Domain::open_endpoint() const {
  const SignalGuard guard;
  Owned<fid_ep> endpoint = open_object<fid_ep>(
      library, "open an endpoint", [&](auto** made) { return fi_endpoint(handle(), offer.info.get(), made, nullptr); });
  if (offer.provider != Provider::Efa) return endpoint;
  library.check(forbid(*endpoint, kSharedMemoryPermitted), "keep EFA from using shared memory");
  if (why_no_vram_.empty()) library.check(forbid(*endpoint, kCudaApiPermitted), "keep EFA from copying with CUDA");
  return endpoint;
}

Owned<fid_cq> Domain::open_completion_queue(fi_wait_obj wait) const {
  fi_cq_attr attributes{};
  attributes.size = kCompletionQueue;
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.wait_obj = wait;
  return open_object<fid_cq>(library, "open a completion queue",
                             [&](auto** made) { return fi_cq_open(handle(), &attributes, made, nullptr); });
}

Owned<fid_mr> Domain::register_range(void* address, size_t length, uint64_t access, bool vram) const {
  const iovec range{address, length};
  fi_mr_attr attributes{};
  attributes.mr_iov = &range;
  attributes.iov_count = 1;
  attributes.access = access;
  // Without FI_MR_PROV_KEY we choose the key, which is all that guards the memory.
  const size_t key_bytes = offer.info->domain_attr->mr_key_size;
  attributes.requested_key = random_word() >> (key_bytes > 0 && key_bytes < 8 ? 64 - 8 * key_bytes : 0);
  attributes.iface = vram ? FI_HMEM_CUDA : FI_HMEM_SYSTEM;  // EFA then tries DMA-BUF, and else nvidia-peermem.
  if (vram) attributes.device.cuda = current_cuda_device();
  return open_object<fid_mr>(
      library, vram ? "register VRAM" : "register memory (see ulimit -l)",
      [&](auto** made) { return fi_mr_regattr(handle(), &attributes, 0, made); }, Reason::RegistrationRefused);
}

Registration Domain::register_memory(void* address, size_t length, bool vram) {
  struct Held {
    std::shared_ptr<Domain> domain;
    Owned<fid_mr> region;
    RegisteredMemory memory;
  };
  // It would be taken for DRAM.
  if (vram && !why_no_vram_.empty()) fail({ErrorCode::NoPath, Reason::RegistrationRefused}, "{}", why_no_vram_);
  const auto held = std::make_shared<Held>();
  held->domain = shared_from_this();
  held->region =
      register_range(address, length, FI_READ | FI_REMOTE_READ | (writes_ ? FI_WRITE | FI_REMOTE_WRITE : 0), vram);
  const bool names_addresses = (offer.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  const Key key{fi_mr_key(held->region.get()), names_addresses ? 0 : reinterpret_cast<uint64_t>(address)};
  held->memory = {fi_mr_desc(held->region.get()), {reinterpret_cast<const char*>(&key), sizeof key}, true};
  return {held, &held->memory};
}

std::unique_ptr<Worker> Domain::make_worker(std::function<void(Arrival)> on_arrival) {
  return std::make_unique<FabricWorker>(shared_from_this(), std::move(on_arrival));
}

}  // namespace tensorferry::detail::libfabric
