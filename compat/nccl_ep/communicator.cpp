#include "communicator.h"

#include <dlfcn.h>

#include <thread>

#include "status.h"

namespace tensorferry::nccl_ep {
namespace {

// Python loads NCCL without making its names global.
void* nccl_function(const char* name) {
  void* function = dlsym(RTLD_DEFAULT, name);
  if (void* library = function == nullptr ? dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD) : nullptr) {
    function = dlsym(library, name);
    dlclose(library);
  }
  if (function == nullptr) refuse_usage(std::string("this process has loaded no NCCL with ") + name);
  return function;
}

template <class... Arguments>
ncclResult_t status_of_nccl(const char* name, Arguments... arguments) {
  return reinterpret_cast<ncclResult_t (*)(Arguments...)>(nccl_function(name))(arguments...);
}

void check_nccl(const char* name, ncclResult_t status) {
  if (status != ncclSuccess) throw Failure(status, std::string(name) + " failed with status " + std::to_string(status));
}

template <class... Arguments>
void call_nccl(const char* name, Arguments... arguments) {
  check_nccl(name, status_of_nccl(name, arguments...));
}

}  // namespace

Communicator::Communicator(ncclComm_t comm) : comm_(comm) {
  if (comm == nullptr) refuse("comm is null");
  call_nccl("ncclCommUserRank", comm, &rank_);
  call_nccl("ncclCommCount", comm, &ranks_);
  call_nccl("ncclCommCuDevice", comm, &device_);
}

void Communicator::all_gather(const void* mine, void* all, size_t bytes, cudaStream_t stream) const {
  ncclResult_t status = status_of_nccl("ncclAllGather", mine, all, bytes, ncclUint8, comm_, stream);
  // A communicator that does not block has yet to queue the work.
  for (; status == ncclInProgress; std::this_thread::yield()) call_nccl("ncclCommGetAsyncError", comm_, &status);
  check_nccl("ncclAllGather", status);
}

void* Communicator::address_of(ncclWindow_t window) const {
  void* address = nullptr;
  call_nccl("ncclWinGetUserPtr", comm_, window, &address);
  return address;
}

}  // namespace tensorferry::nccl_ep
