#include "arrays.h"

#include <string_view>

namespace tensorferry::python {
namespace {

bool extend(Run& run, uint64_t address, uint64_t length) {
  if (length != run.length || address <= run.address) return false;
  const uint64_t stride = run.count == 1 ? address - run.address : run.stride;
  if (stride < length || address - run.address != run.count * stride) return false;
  run.stride = stride;
  ++run.count;
  return true;
}

}  // namespace

std::vector<Run> read_runs(const RunTable& table, bool fold) {
  const auto rows = table.view();
  const bool strided = rows.shape(1) == 4;
  std::vector<Run> runs;
  for (size_t i = 0; i < rows.shape(0); ++i) {
    if (strided) {
      runs.push_back({rows(i, 0), rows(i, 1), rows(i, 2), rows(i, 3)});
    } else if (!fold || runs.empty() || !extend(runs.back(), rows(i, 0), rows(i, 1))) {
      runs.push_back({rows(i, 0), rows(i, 1)});
    }
  }
  return runs;
}

IndexBuffer::IndexBuffer(nanobind::handle object) {
  if (object.is_none() || view_in_place(object)) return;
  const nanobind::object converted = nanobind::module_::import_("tensorferry._memory").attr("index_array")(object);
  if (!view_in_place(converted)) throw nanobind::type_error("the indices cannot be read");
}

bool IndexBuffer::view_in_place(nanobind::handle object) {
  if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    buffer_ = {};
    return false;
  }
  const std::string_view format = buffer_.format;
  if (buffer_.ndim == 1 && (format == "i" || format == "l" || format == "q")) return true;
  PyBuffer_Release(&buffer_);
  return false;
}

Indices IndexBuffer::indices() const {
  if (buffer_.obj == nullptr) return {};
  const auto bytes = static_cast<size_t>(buffer_.len);
  if (buffer_.itemsize == sizeof(int32_t)) {
    return std::span(static_cast<const int32_t*>(buffer_.buf), bytes / sizeof(int32_t));
  }
  return std::span(static_cast<const int64_t*>(buffer_.buf), bytes / sizeof(int64_t));
}

}  // namespace tensorferry::python
