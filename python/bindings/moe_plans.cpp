// The two loops that every planned MoE call runs. In Python they would cost most of what the plan saves.
#include <nanobind/nanobind.h>

#include "common.h"

namespace tensorferry::python {
namespace {

constexpr int kMostLevels = 3;  // The arguments, a call among them, and a tuple in that.

// What is called may give up the GIL.
template <class Call>
nb::object result_of(Call call) {
  PyObject* result = unless_python_has_ended(call);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object call_with(nb::handle function, nb::handle argument) {
  return result_of([=] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
}

bool is_constant(nb::handle value) {
  return value.is_none() || PyBool_Check(value.ptr()) || PyLong_CheckExact(value.ptr()) ||
         PyUnicode_CheckExact(value.ptr());
}

// Whatever is not a constant starts with its type, so that different arguments never give the same items.
bool add_items(nb::handle value, const nb::dict& readers, int level, nb::list& items) {
  if (is_constant(value)) {
    items.append(value);
    return true;
  }
  items.append(value.type());
  if (PyObject* found = PyDict_GetItem(readers.ptr(), value.type().ptr())) {
    for (const nb::handle read : nb::cast<nb::tuple>(nb::handle(found))) items.append(call_with(read, value));
    return true;
  }
  if (level == kMostLevels || !PyTuple_Check(value.ptr())) return false;
  const auto parts = nb::borrow<nb::tuple>(value);
  items.append(parts.size());
  for (const nb::handle part : parts) {
    if (!add_items(part, readers, level + 1, items)) return false;
  }
  return true;
}

// `readers` gives, for an exact type, the functions whose results stand for a value. With any other type there is no
// signature.
nb::object signature(const nb::dict& readers, const nb::tuple& arguments) {
  nb::list items;
  return add_items(arguments, readers, 0, items) ? nb::object(nb::tuple(items)) : nb::none();
}

// Each of `entries` is an array's name in `arrays`, the place of its address in `fields`, and its recipe.
void allocate_arrays(nb::handle allocate, nb::handle address, const nb::tuple& entries, const nb::dict& arrays,
                     const nb::list& fields) {
  for (const nb::handle each : entries) {
    const auto entry = nb::cast<nb::tuple>(each);
    const nb::object recipe = entry[2];
    const nb::object array = result_of([&] { return PyObject_CallObject(allocate.ptr(), recipe.ptr()); });
    arrays[entry[0]] = array;
    fields[nb::cast<size_t>(entry[1])] = call_with(address, array);
  }
}

}  // namespace

void bind_moe_plans(nb::module_& module) {
  module.def("signature", signature);
  module.def("allocate_arrays", allocate_arrays);
}

}  // namespace tensorferry::python
