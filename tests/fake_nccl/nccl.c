// A libnccl.so.2 with what libnccl_ep.so.0 needs, for processes that share a file. Unlike NCCL, it lets ranks share a
// GPU. tests/python/test_nccl_ep.py compiles it.
#include <dlfcn.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

struct Board {
  atomic_uint arrivals;
  char parts[];
};

// The test makes it.
struct ncclComm {
  int rank, ranks;
  struct Board* board;
};

void fake_nccl_barrier(ncclComm_t comm) {
  const unsigned round = atomic_fetch_add(&comm->board->arrivals, 1) / comm->ranks;
  while (comm->board->arrivals / comm->ranks == round) usleep(100);
}

static int copy_and_wait(void* destination, const void* source, size_t bytes, cudaStream_t stream) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*copy)(void*, const void*, size_t, cudaStream_t) = dlsym(driver, "cuMemcpyAsync");
  int (*synchronize)(cudaStream_t) = dlsym(driver, "cuStreamSynchronize");
  return copy(destination, source, bytes, stream) || synchronize(stream);
}

// The type is taken for bytes.
ncclResult_t ncclAllGather(const void* mine, void* all, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  int failed = type != ncclUint8 || copy_and_wait(comm->board->parts + comm->rank * count, mine, count, stream);
  fake_nccl_barrier(comm);
  failed |= copy_and_wait(all, comm->board->parts, comm->ranks * count, stream);
  fake_nccl_barrier(comm);
  return failed ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) { return *ranks = comm->ranks, ncclSuccess; }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) { return *device = 0, ncclSuccess; }

// A window is its own address.
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** address) {
  return *address = window, ncclSuccess;
}
