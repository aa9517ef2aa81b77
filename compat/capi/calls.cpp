#include "calls.h"

#include <cstdlib>
#include <cstring>
#include <new>
#include <sstream>

#include "failure_log.h"

namespace tensorferry::capi {

Status status_from(nixl_status_t status) {
  switch (status) {
    case NIXL_SUCCESS:
      return Status::Success;
    case NIXL_IN_PROG:
      return Status::InProgress;
    case NIXL_ERR_INVALID_PARAM:
      return Status::InvalidParam;
    case NIXL_ERR_NOT_FOUND:
      return Status::NotFound;
    default:
      return Status::Backend;
  }
}

void require_pointers(const Call& call) {
  size_t position = 0;
  for (const void* pointer : call.pointers) {
    ++position;
    if (pointer != nullptr) continue;
    std::istringstream names(call.names);
    std::string name;
    while (position-- > 0) std::getline(names >> std::ws, name, ',');
    throw std::invalid_argument("the argument " + name + " is null");
  }
}

Status report(const char* function, const std::exception& failure) noexcept {
  compat::log_failure(function, failure);
  return dynamic_cast<const std::invalid_argument*>(&failure) != nullptr ? Status::InvalidParam : Status::Backend;
}

std::string bytes_at(const void* data, size_t size) {
  if (size == 0) return {};
  if (data == nullptr) throw std::invalid_argument("the pointer to " + std::to_string(size) + " bytes is null");
  return {static_cast<const char*>(data), size};
}

char* copy_for_caller(const std::string& text) {
  void* copy = std::malloc(text.size() + 1);
  if (copy == nullptr) throw std::bad_alloc();
  return static_cast<char*>(std::memcpy(copy, text.c_str(), text.size() + 1));
}

void copy_out(const std::string& bytes, void** data, size_t* size) {
  *data = bytes.empty() ? nullptr : copy_for_caller(bytes);
  *size = bytes.size();
}

void require_index(size_t index, size_t size) {
  if (index < size) return;
  throw std::invalid_argument("there is no entry " + std::to_string(index) + " among " + std::to_string(size));
}

}  // namespace tensorferry::capi
