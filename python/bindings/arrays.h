#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <vector>

#include "tensorferry/memory.h"

// Reads the arrays that describe pieces and indices.
namespace tensorferry::python {

// Rows of (address, length) or (address, length, stride, count).
using RunTable = nanobind::ndarray<const uint64_t, nanobind::ndim<2>, nanobind::device::cpu>;

// With `fold`, evenly spaced pieces become one run on the way, which saves a copy of millions of rows.
std::vector<Run> read_runs(const RunTable& table, bool fold);

// None, or indices. A contiguous row of 32-bit or 64-bit integers is used in place; Python converts all else.
class IndexBuffer {
 public:
  explicit IndexBuffer(nanobind::handle object);
  IndexBuffer(const IndexBuffer&) = delete;
  IndexBuffer& operator=(const IndexBuffer&) = delete;
  ~IndexBuffer() { PyBuffer_Release(&buffer_); }

  Indices indices() const;

 private:
  bool view_in_place(nanobind::handle object);

  Py_buffer buffer_{};
};

}  // namespace tensorferry::python
