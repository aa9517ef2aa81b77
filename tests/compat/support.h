#pragma once

#include <gtest/gtest.h>
#include <netinet/in.h>
#include <nixl.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

namespace nixl_test {

constexpr size_t kBlock = 4096;
constexpr int kBlocks = 32;

template <class Condition>
bool eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

// Gives what the action logged.
template <class Action>
std::string log_of(Action action) {
  testing::internal::CaptureStderr();
  action();
  return testing::internal::GetCapturedStderr();
}

#define EXPECT_REFUSED(call, status, cause)                               \
  {                                                                       \
    const std::string log = log_of([&] { EXPECT_EQ((call), (status)); }); \
    EXPECT_PRED_FORMAT2(testing::IsSubstring, #status, log);              \
    EXPECT_PRED_FORMAT2(testing::IsSubstring, (cause), log);              \
  }

// An agent with one back end and a registered pool, in which each byte of block i is `first` + i.
struct Node {
  Node(const std::string& own_name, uint8_t first, const char* plugin = "UCX", const nixlAgentConfig& config = {},
       const nixl_b_params_t& params = {})
      : name(own_name), agent(own_name, config) {
    for (size_t i = 0; i < pool.size(); ++i) pool[i] = static_cast<uint8_t>(first + i / kBlock);
    EXPECT_EQ(agent.createBackend(plugin, params, backend), NIXL_SUCCESS);
    options.backends.push_back(backend);
    whole.addDesc(nixlBlobDesc{address(0), pool.size(), 0});
    EXPECT_EQ(agent.registerMem(whole, &options), NIXL_SUCCESS);
  }

  uintptr_t address(int block) const { return reinterpret_cast<uintptr_t>(pool.data()) + block * kBlock; }

  nixl_xfer_dlist_t blocks(const std::vector<int>& indices) const {
    nixl_xfer_dlist_t list{DRAM_SEG};
    for (const int index : indices) list.addDesc(nixlBasicDesc{address(index), kBlock, 0});
    return list;
  }

  bool holds(int block, uint8_t value) const {
    return std::count(pool.data() + block * kBlock, pool.data() + (block + 1) * kBlock, value) == kBlock;
  }

  void meet(const Node& other) {
    nixl_blob_t metadata;
    std::string loaded;
    ASSERT_EQ(other.agent.getLocalMD(metadata), NIXL_SUCCESS);
    ASSERT_EQ(agent.loadRemoteMD(metadata, loaded), NIXL_SUCCESS);
    ASSERT_EQ(loaded, other.name);
  }

  nixlXferReqH* request(nixl_xfer_op_t operation, const nixl_xfer_dlist_t& local, const nixl_xfer_dlist_t& remote,
                        const std::string& peer, const nixl_opt_args_t* with = nullptr) const {
    nixlXferReqH* handle = nullptr;
    EXPECT_EQ(agent.createXferReq(operation, local, remote, peer, handle, with), NIXL_SUCCESS);
    return handle;
  }

  nixl_status_t finish(nixlXferReqH* handle) const {
    nixl_status_t status = NIXL_IN_PROG;
    eventually([&] { return (status = agent.getXferStatus(handle)) != NIXL_IN_PROG; });
    return status;
  }

  // As engines do, it ignores what the post returns.
  nixl_status_t run(nixlXferReqH* handle, const nixl_opt_args_t* with = nullptr) const {
    agent.postXferReq(handle, with);
    return finish(handle);
  }

  std::vector<std::string> messages_from(const std::string& sender, size_t count) {
    nixl_notifs_t all;
    eventually([&] { return agent.getNotifs(all) != NIXL_SUCCESS || all[sender].size() >= count; });
    return all[sender];
  }

  nixl_status_t check(const std::string& peer) const { return agent.checkRemoteMD(peer, nixl_xfer_dlist_t{DRAM_SEG}); }

  std::vector<uint8_t> pool = std::vector<uint8_t>(kBlocks * kBlock);
  std::string name;
  nixlAgent agent;
  nixlBackendH* backend = nullptr;
  nixl_opt_args_t options;
  nixl_reg_dlist_t whole{DRAM_SEG};
};

// A port on loopback that takes connections, and by itself never answers.
struct Port {
  Port() {
    sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    EXPECT_TRUE(bind(descriptor, generic, length) == 0 && getsockname(descriptor, generic, &length) == 0 &&
                listen(descriptor, 8) == 0);
    options.ipAddr = "127.0.0.1";
    options.port = ntohs(address.sin_port);
  }
  ~Port() { close(descriptor); }

  int descriptor = socket(AF_INET, SOCK_STREAM, 0);
  nixl_opt_args_t options;
};

struct Folder {
  Folder() { EXPECT_NE(mkdtemp(path.data()), nullptr); }
  ~Folder() { std::filesystem::remove_all(path); }
  std::string path = testing::TempDir() + "nixl-XXXXXX";
};

inline nixl_reg_dlist_t list_of(nixl_mem_t type, const std::vector<nixlBlobDesc>& entries) {
  nixl_reg_dlist_t list{type};
  for (const nixlBlobDesc& entry : entries) list.addDesc(entry);
  return list;
}

// Sets a variable for the agents that are made meanwhile.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) { setenv(name, value.c_str(), 1); }
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

}  // namespace nixl_test
