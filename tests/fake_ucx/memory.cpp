#include "memory.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace fake_ucx {
namespace {

using MapForNic = void* (*)(uint64_t address, size_t length);

MapForNic find_map_for_nic() {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver != nullptr ? reinterpret_cast<MapForNic>(dlsym(driver, "fake_cuda_map_for_nic")) : nullptr;
}

// As with a real NIC, the registration keeps to the pages that back the addresses now.
bool pin_vram(Registration& registration) {
  Key& key = registration.key;
  const size_t page = getpagesize();
  const size_t offset = key.address % page;
  const size_t length = (offset + key.length + page - 1) / page * page;
  auto* pages = static_cast<char*>(reaches_vram() ? find_map_for_nic()(key.address - offset, length) : nullptr);
  if (pages == nullptr) return false;
  registration.vram_pages = {pages, length};
  key.view = pages + offset;
  return true;
}

}  // namespace

bool reaches_vram() { return find_map_for_nic() != nullptr; }

// The id is read last, so it vouches for the bytes.
bool Key::fetch(uint64_t start, std::span<char> bytes) const {
  uint64_t found = 0;
  const std::array<iovec, 2> to{{{bytes.data(), bytes.size()}, {&found, sizeof found}}};
  const std::array<iovec, 2> from{
      {{view + (start - address), bytes.size()}, {const_cast<void*>(id_holder), sizeof found}}};
  return process_vm_readv(process, to.data(), to.size(), from.data(), from.size(), 0) > 0 && found == id;
}

bool Key::deposit(uint64_t start, std::span<const char> bytes) const {
  const iovec from{const_cast<char*>(bytes.data()), bytes.size()};
  const iovec to{view + (start - address), bytes.size()};
  return fetch(start, {}) && process_vm_writev(process, &from, 1, &to, 1, 0) > 0;
}

bool Registration::store(uint64_t start, std::span<const char> bytes) {
  const std::lock_guard lock(mutex);
  if (live_id == 0) return false;
  std::memcpy(key.view + (start - key.address), bytes.data(), bytes.size());
  return true;
}

void Registration::end() {
  const std::lock_guard lock(mutex);
  live_id = 0;
  if (!vram_pages.empty()) munmap(vram_pages.data(), vram_pages.size());
}

}  // namespace fake_ucx

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t* parameters, ucp_mem_h* handle) {
  using fake_ucx::Refusal;
  const auto has = [&](uint64_t field) { return (parameters->field_mask & field) != 0; };
  const auto registration = std::make_shared<fake_ucx::Registration>();
  if (has(UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)) registration->memory_type = parameters->memory_type;
  registration->live_id = fake_ucx::unique_id();
  fake_ucx::Key& key = registration->key;
  const bool is_vram = registration->memory_type == UCS_MEMORY_TYPE_CUDA;
  key = {.memory_domains = is_vram && context->fabric->refuses(Refusal::GpuDirect) ? 0U : 1U,
         .process = getpid(),
         .context = context->id,
         .address = reinterpret_cast<uint64_t>(parameters->address),
         .length = parameters->length,
         .protection = has(UCP_MEM_MAP_PARAM_FIELD_PROT) ? parameters->prot : ~0U,
         .view = static_cast<char*>(parameters->address),
         .id = registration->live_id,
         .id_holder = &registration->live_id};

  if (context->fabric->refuses(is_vram ? Refusal::VramRegistration : Refusal::HostRegistration))
    return UCS_ERR_IO_ERROR;
  std::array<char, 1> probe{};  // VRAM that is passed off as host memory fails this.
  if (!(is_vram ? fake_ucx::pin_vram(*registration) : key.fetch(key.address, probe))) return UCS_ERR_IO_ERROR;
  *handle = new ucp_mem{registration};
  return UCS_OK;
}

ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h handle) {
  if (handle->registration->key.context != context->id)
    context->fabric->report_misuse("memory was unmapped in another context than its own");
  const fake_ucx::WriteLock lock(*context->fabric);
  handle->registration->end();
  delete handle;
  return UCS_OK;
}

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h handle, void** packed, size_t* size) {
  if (handle->registration->key.context != context->id) return UCS_ERR_INVALID_PARAM;
  *packed = new fake_ucx::Key(handle->registration->key);
  *size = sizeof(fake_ucx::Key);
  return UCS_OK;
}

void ucp_rkey_buffer_release(void* packed) { delete static_cast<fake_ucx::Key*>(packed); }
