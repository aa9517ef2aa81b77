#include "arguments.h"

#include <span>

#include "device.h"

namespace tensorferry::nccl_ep {
namespace {

constexpr size_t kVectorBytes = 16;

std::string spell(std::span<const size_t> sizes) {
  std::string text;
  for (const size_t size : sizes) {
    text.append(text.empty() ? "" : ", ").append(size == Axes::kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

void check_sizes(const ncclEpTensor_t& tensor, const std::string_view name, const Axes& axes) {
  const std::span wanted(axes.sizes.data(), axes.count);
  if (tensor.ndim != axes.count || tensor.sizes == nullptr) {
    refuse(std::string(name) + " has " + std::to_string(tensor.sizes == nullptr ? 0 : tensor.ndim) +
           " axes, but must be " + spell(wanted));
  }
  size_t elements = 1;
  for (unsigned axis = 0; axis < axes.count; ++axis) {
    const size_t size = tensor.sizes[axis];
    const bool is_too_large = __builtin_mul_overflow(elements, size, &elements) || size > SIZE_MAX / kVectorBytes;
    if (is_too_large || (wanted[axis] != Axes::kAny && wanted[axis] != size)) {
      refuse(std::string(name) + " is " + spell({tensor.sizes, tensor.ndim}) + ", but must be " + spell(wanted));
    }
  }
}

}  // namespace

size_t bytes_of(const ncclDataType_t& type, const char* name) {
  static constexpr std::array<size_t, 13> kBytes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1, 1};
  return kBytes[read_enum(type, ncclFloat4x2, name)];
}

Axes Axes::operator+(size_t size) const {
  Axes longer = *this;
  longer.sizes.at(longer.count++) = size;
  return longer;
}

Array read_tensor(const Communicator& communicator, const ncclEpTensor_t* tensor, const char* name, const Axes& axes,
                  std::initializer_list<ncclDataType_t> types) {
  if (tensor == nullptr) return {};
  if (tensor->size < sizeof *tensor ||
      (tensor->magic != NCCL_EP_TENSOR_MAGIC && tensor->magic != kAllocatedTensorMagic)) {
    refuse(std::string(name) + " has a wrong size or magic; start it from NCCL_EP_TENSOR_INIT");
  }
  check_sizes(*tensor, name, axes);
  const size_t element_bytes = bytes_of(tensor->datatype, "a tensor's datatype");
  if (types.size() != 0 && std::count(types.begin(), types.end(), tensor->datatype) == 0) {
    refuse(std::string(name) + " has the datatype " + std::to_string(tensor->datatype) + " instead of " +
           std::to_string(*types.begin()));
  }
  const size_t width = tensor->sizes[axes.count - 1];
  Array array{tensor->data, tensor->datatype, 1, width, width * element_bytes};
  for (unsigned axis = 0; axis + 1 < axes.count; ++axis) array.rows *= tensor->sizes[axis];
  if (array.rows == 0 || width == 0) {
    array.data = nullptr;
    return array;
  }
  if (array.data == nullptr && tensor->win_hdl != nullptr) {
    array.data = static_cast<std::byte*>(communicator.address_of(tensor->win_hdl)) + tensor->win_offset;
  }
  // The Exchange would find a bad output only after it has sent, and does not see what the touch-up writes.
  if (array.data == nullptr || !Device::reaches(communicator.device(), array.data)) {
    refuse(std::string(name) + " is not on the group's GPU");
  }
  if (reinterpret_cast<uintptr_t>(array.data) % element_bytes != 0) refuse(std::string(name) + " is misaligned");
  return array;
}

void require_vectors(const Array& array, const char* name) {
  if (array.row_bytes == 0 || (reinterpret_cast<uintptr_t>(array.data) | array.row_bytes) % kVectorBytes != 0) {
    refuse(std::string(name) + " must start at, and have rows of, a multiple of 16 bytes; a row has " +
           std::to_string(array.row_bytes));
  }
}

void require_if(bool is_needed, const ncclEpTensor_t* tensor, const char* name, const char* when) {
  if (is_needed && tensor == nullptr) refuse(std::string(name) + " is needed " + when);
}

void forbid_if(bool is_unused, const ncclEpTensor_t* tensor, const char* name, const char* when) {
  if (is_unused && tensor != nullptr) refuse(std::string(name) + " must be null " + when);
}

}  // namespace tensorferry::nccl_ep
