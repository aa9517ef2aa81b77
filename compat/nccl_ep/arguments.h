// Reads and checks the structs and tensors that a caller passes.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "communicator.h"
#include "status.h"

namespace tensorferry::nccl_ep {

// Marks a tensor from ncclEpTensorAlloc().
inline constexpr unsigned kAllocatedTensorMagic = 0x7E450A11;

// The bytes of a struct's first release, for those that have grown since.
template <class Struct>
inline constexpr size_t kFirstSize = sizeof(Struct);
template <>
inline constexpr size_t kFirstSize<ncclEpGroupConfig_t> = offsetof(ncclEpGroupConfig_t, zero_copy);
template <>
inline constexpr size_t kFirstSize<ncclEpLayoutInfo_t> = offsetof(ncclEpLayoutInfo_t, recv_topk_idx_kind);
template <>
inline constexpr size_t kFirstSize<ncclEpCombineInputs_t> = offsetof(ncclEpCombineInputs_t, scales);
template <>
inline constexpr size_t kFirstSize<ncclEpDispatchConfig_t> = offsetof(ncclEpDispatchConfig_t, quant_recipe);
template <>
inline constexpr size_t kFirstSize<ncclEpCombineConfig_t> = offsetof(ncclEpCombineConfig_t, quant_recipe);

// A copy with zeros for the fields that the caller's release lacks, and for all if `given` is null.
template <class Struct>
Struct read_struct(const Struct* given, const char* name) {
  Struct copy{};
  if (given == nullptr) return copy;
  if (given->magic != NCCL_EP_MAGIC || given->size < kFirstSize<Struct>) {
    refuse(std::string(name) + " has a wrong size or magic; start it from its _INIT macro");
  }
  std::memcpy(&copy, given, std::min<size_t>(given->size, sizeof copy));
  return copy;
}

// C lets an enum hold any number, and C++ does not, so this looks at its bytes.
template <class Enum>
Enum read_enum(const Enum& given, std::type_identity_t<Enum> last, const char* name) {
  unsigned number = 0;
  std::memcpy(&number, &given, sizeof number);
  if (number > static_cast<unsigned>(last)) refuse(std::string(name) + " has no value " + std::to_string(number));
  return given;
}

size_t bytes_of(const ncclDataType_t& type, const char* name);

// The sizes that a tensor must have.
struct Axes {
  static constexpr size_t kAny = SIZE_MAX;

  std::array<size_t, 3> sizes = {};
  unsigned count = 0;

  Axes operator+(size_t size) const;
};

// A tensor that has been checked. That of a null pointer is all zeros.
struct Array {
  void* data = nullptr;
  ncclDataType_t type = {};
  size_t rows = 0;       // All axes but the last.
  size_t width = 0;      // The last axis.
  size_t row_bytes = 0;  // The same, in bytes.

  template <class Element>
  Element* as() const {
    return static_cast<Element*>(data);
  }
};

// An empty `types` allows all.
Array read_tensor(const Communicator& communicator, const ncclEpTensor_t* tensor, const char* name, const Axes& axes,
                  std::initializer_list<ncclDataType_t> types = {});

// For rows and scales, which move in pieces of 16 bytes.
void require_vectors(const Array& array, const char* name);

// These refuse a tensor that is missing, or given. `when` ends the sentence.
void require_if(bool is_needed, const ncclEpTensor_t* tensor, const char* name, const char* when);
void forbid_if(bool is_unused, const ncclEpTensor_t* tensor, const char* name, const char* when);

}  // namespace tensorferry::nccl_ep
