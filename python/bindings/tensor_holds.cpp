// Keeps the memory of a PyTorch storage in place while any registration needs it. This is C++ so that neither another
// thread nor a signal handler can run in the middle of taking or releasing a hold.
#include <nanobind/nanobind.h>

#include <memory>
#include <unordered_map>
#include <utility>

#include "common.h"

namespace tensorferry::python {
namespace {

class HeldStorage;

// By the address of their flag. The GIL guards it.
std::unordered_map<uintptr_t, std::weak_ptr<HeldStorage>>& held_storages() {
  static auto* const storages = new std::unordered_map<uintptr_t, std::weak_ptr<HeldStorage>>;
  return *storages;
}

class HeldStorage {
 public:
  // `resizable` is the address of the storage's flag. `refusals` are set as attributes, which hide its methods.
  HeldStorage(nb::object storage, uintptr_t resizable, nb::dict refusals)
      : storage_(std::move(storage)), resizable_(reinterpret_cast<bool*>(resizable)), refusals_(std::move(refusals)) {
    for (const auto [name, refusal] : refusals_) nb::setattr(storage_, name, refusal);
    was_resizable_ = std::exchange(*resizable_, false);
  }
  HeldStorage(const HeldStorage&) = delete;
  HeldStorage& operator=(const HeldStorage&) = delete;
  ~HeldStorage() { release(); }

  void release() noexcept {
    if (resizable_ == nullptr) return;
    held_storages().erase(reinterpret_cast<uintptr_t>(resizable_));
    *std::exchange(resizable_, nullptr) = was_resizable_;
    const nb::error_scope pending;
    for (const auto [name, refusal] : refusals_) {
      if (PyObject_SetAttr(storage_.ptr(), name.ptr(), nullptr) != 0) PyErr_Clear();
    }
  }

 private:
  nb::object storage_;
  bool* resizable_;
  nb::dict refusals_;
  bool was_resizable_ = false;
};

struct StorageHold {
  std::shared_ptr<HeldStorage> shared;
};

StorageHold hold_storage(nb::object storage, uintptr_t resizable, nb::dict refusals) {
  std::weak_ptr<HeldStorage>& known = held_storages()[resizable];
  auto held = known.lock();
  if (!held) known = held = std::make_shared<HeldStorage>(std::move(storage), resizable, std::move(refusals));
  return {std::move(held)};
}

void release_storages() {
  for (const auto& [flag, known] : std::exchange(held_storages(), {})) {
    if (const auto held = known.lock()) held->release();
  }
}

}  // namespace

void bind_tensor_holds(nb::module_& module) {
  const nb::class_<StorageHold> type(module, "StorageHold");
  module.def("hold_storage", hold_storage);
  module.def("release_storages", release_storages);
}

}  // namespace tensorferry::python
