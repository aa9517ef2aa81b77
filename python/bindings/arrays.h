#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <vector>

#include "tensorferry/memory.h"

// Reads the arrays that the Python layer has already brought into shape.
namespace tensorferry::python {

// Rows of (address, length) or (address, length, stride, count).
using RunTable = nanobind::ndarray<const uint64_t, nanobind::ndim<2>, nanobind::device::cpu>;

// With `fold`, evenly spaced pieces become one run on the way, which saves a copy of millions of rows.
std::vector<Run> read_runs(const RunTable& table, bool fold);

// None, or a contiguous buffer of 32-bit or 64-bit signed integers.
class IndexBuffer {
 public:
  explicit IndexBuffer(nanobind::handle object);
  IndexBuffer(const IndexBuffer&) = delete;
  IndexBuffer& operator=(const IndexBuffer&) = delete;
  ~IndexBuffer() { PyBuffer_Release(&buffer_); }

  Indices indices() const;

 private:
  Py_buffer buffer_{};
};

}  // namespace tensorferry::python
