#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <map>
#include <string>
#include <string_view>

#include "base/interruption.h"
#include "tensorferry/agent.h"

namespace tensorferry::python {

namespace nb = nanobind;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // At exit Python ends daemon threads by unwinding them, which in a destructor would abort the process.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

template <class Action>
auto without_gil(Action&& action) {
  const WithoutGil released;
  return action();
}

// At exit Python ends a daemon thread that asks for the GIL by unwinding it, which would run destructors that need the
// GIL or abort in a noexcept frame. So `call` must be plain C, and the thread stays here until the process ends.
template <class Call>
auto unless_python_has_ended(Call call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

inline bool has_signal_handler_raised() {
  if (gettid() != getpid()) return false;  // Python runs its handlers on the main thread only.
  const nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

// Runs a blocking call without the GIL. Signal handlers run while it waits, and what one raises ends the call.
template <class Action>
auto until_interrupted(Action action) {
  try {
    return without_gil([&] {
      const detail::Interruptible call(has_signal_handler_raised);
      if constexpr (std::is_void_v<decltype(action())>) {
        action();
        call.fail_if_it_was_interrupted();
      } else {
        auto result = action();
        call.fail_if_it_was_interrupted();
        return result;
      }
    });
  } catch (const std::exception&) {
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    throw;
  }
}

using ReleaseGil = nb::call_guard<WithoutGil>;

inline nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
inline std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A peer written in C++ may have a name that is not UTF-8.
inline nb::object to_text(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

// Call it with the GIL, which keeps os.environ still.
inline Config config_with(const std::map<std::string, std::string>& settings) {
  Config config = Config::from_environment();
  for (const auto& [setting, value] : settings) config.set(setting, value);
  return config;
}

void bind_blocks(nb::module_& module);
void bind_diagnostics(nb::module_& module);
void bind_log(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_moe_plans(nb::module_& module);
void bind_nixl(nb::module_& module);
void bind_tensor_holds(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_storage(nb::module_& module, nb::class_<Agent>& agent, nb::class_<Transfer>& transfer);

}  // namespace tensorferry::python
