#pragma once

#include <cstdint>
#include <string_view>

#include "platform/gpu.h"

// NVIDIA's cuFile, loaded at run time. Each call throws the reason why it cannot be done.
namespace tensorferry::detail {

enum class CuFileMode : uint8_t {
  Compatibility,  // It copies through DRAM.
  Direct,         // It has a driver for DMA, and may not fall back.
  Either,         // It has a driver for DMA, and falls back in silence on file systems without support.
};
std::string_view to_string(CuFileMode mode);

// Only looks for the library.
void load_cufile();

// The first call starts cuFile, which can take seconds.
CuFileMode start_cufile(Gpu& gpu);

class CuFileHandle {
 public:
  // The descriptor must outlive the handle.
  CuFileHandle(Gpu& gpu, int descriptor);
  CuFileHandle(const CuFileHandle&) = delete;
  CuFileHandle& operator=(const CuFileHandle&) = delete;
  ~CuFileHandle();

  // The bytes that were moved, which are fewer at the end of the file. Errors of the file are thrown as
  // std::system_error.
  uint64_t move(bool is_read, Gpu& gpu, uint64_t address, uint64_t length, uint64_t offset) const;

 private:
  void* handle_ = nullptr;
};

}  // namespace tensorferry::detail
