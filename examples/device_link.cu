// A kernel writes into another agent's VRAM and signals, and that agent's kernel waits for the signal. Both agents are
// in this process. In two processes, on one host or two, only the metadata would have to travel.
#include <cuda_runtime.h>
#include <tensorferry/tensorferry.h>

#include <cstdio>
#include <tensorferry/device/link.cuh>

namespace tf = tensorferry;

constexpr unsigned kValues = 1 << 18;

struct Mailbox {
  uint64_t arrivals;
  alignas(16) unsigned values[kValues];
};

// Each block sends its share, and adds 1 to the peer's counter. The addition follows the block's bytes.
__global__ void send(tf::device::Link* link, Mailbox* own) {
  const unsigned share = kValues / gridDim.x;
  const unsigned first = blockIdx.x * share;
  for (unsigned i = threadIdx.x; i < share; i += blockDim.x) own->values[first + i] = first + i;
  constexpr auto kBlock = tf::device::Scope::Block;
  const size_t offset = offsetof(Mailbox, values) + first * sizeof(unsigned);
  tf::device::put<kBlock>(*link, 0, offset, own->values + first, share * sizeof(unsigned));
  tf::device::add<kBlock>(*link, 0, offsetof(Mailbox, arrivals), 1);
}

__global__ void receive(tf::device::Link* link, const Mailbox* own, unsigned senders, unsigned* right) {
  if (threadIdx.x == 0) tf::device::wait(*link, 0, &own->arrivals, senders);
  __syncthreads();
  for (unsigned i = threadIdx.x; i < kValues; i += blockDim.x) atomicAdd(right, own->values[i] == i ? 1 : 0);
}

struct Rank {
  explicit Rank(const char* name) : agent(name) {
    cudaMalloc(&mailbox, sizeof(Mailbox));
    cudaMemset(mailbox, 0, sizeof(Mailbox));
    agent.register_memory(mailbox, sizeof(Mailbox));
  }

  tf::DeviceLink link_to(const Rank& other) {
    const tf::Peer peer = agent.add_peer(other.agent.metadata());
    const tf::Window window{peer, peer.regions().front().address, sizeof(Mailbox)};
    return {agent, {&window, 1}};
  }

  tf::Agent agent;
  Mailbox* mailbox = nullptr;
};

int main() {
  constexpr unsigned kBlocks = 8;
  Rank sender("sender");
  Rank receiver("receiver");
  const tf::DeviceLink forth = sender.link_to(receiver);
  const tf::DeviceLink back = receiver.link_to(sender);
  unsigned* right = nullptr;
  cudaMallocHost(&right, sizeof *right);
  *right = 0;

  send<<<kBlocks, 256>>>(forth.handle(), sender.mailbox);
  receive<<<1, 256>>>(back.handle(), receiver.mailbox, kBlocks, right);
  if (const cudaError_t error = cudaDeviceSynchronize()) std::puts(cudaGetErrorString(error));
  forth.check();
  back.check();
  std::printf("%s %u values arrived\n", *right == kValues ? "all" : "only", *right);
  return *right == kValues ? 0 : 1;
}
