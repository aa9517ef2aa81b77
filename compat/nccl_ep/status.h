// How a failure becomes a status and a line in the log.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>

#include "nccl_ep.h"

namespace tensorferry::nccl_ep {

struct Failure : std::runtime_error {
  Failure(ncclResult_t result, const std::string& cause) : std::runtime_error(cause), status(result) {}
  ncclResult_t status;
};

// These two throw for a bad argument, and for a call that is not possible now or here.
[[noreturn]] void refuse(const std::string& cause);
[[noreturn]] void refuse_usage(const std::string& cause);

template <class Value>
Value& required(Value* pointer, const char* name) {
  if (pointer == nullptr) refuse(std::string(name) + " is null");
  return *pointer;
}

ncclResult_t report(const char* function, const std::exception& failure) noexcept;

template <class Body>
ncclResult_t guarded(const char* function, Body body) {
  try {
    body();
    return ncclSuccess;
  } catch (const std::exception& failure) {
    return report(function, failure);
  }
}

}  // namespace tensorferry::nccl_ep
