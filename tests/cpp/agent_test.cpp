// The public API under many threads, for the sanitizers. The conformance suite is in tests/python.
#include <atomic>
#include <future>
#include <thread>

#include "support.h"

namespace tensorferry::test {
namespace {

constexpr size_t kLength = 2 << 20;

template <class Body>
void on_threads(unsigned count, Body body) {
  std::vector<std::future<void>> threads;
  for (unsigned number = 0; number < count; ++number) threads.push_back(std::async(std::launch::async, body, number));
  for (auto& thread : threads) thread.get();
}

// Memory whose owner frees it right after deregistering, so that any later access is a sanitizer's report.
struct Registered {
  Registered(Agent& owner, Bytes initial)
      : agent(owner), bytes(std::move(initial)), region(agent.register_memory(bytes.data(), bytes.size())) {}
  Registered(const Registered&) = delete;
  Registered& operator=(const Registered&) = delete;
  ~Registered() {
    EXPECT_EQ(error_of([this] { agent.deregister(region, kPatience); }), std::nullopt);
  }

  Agent& agent;
  Bytes bytes;
  Region region;
};

class AgentTest : public testing::TestWithParam<Path> {
 protected:
  void SetUp() override {
    if (GetParam() == Path::Ucx && config_for({}).ucx_library.empty()) GTEST_SKIP() << "UCX was not found";
  }

  Transfer pair_up(Direction direction, const Registered& mine, const Registered& theirs, size_t block,
                   const std::optional<Lease>& lease = {}) {
    const Peer peer = near_.add_peer(far_.metadata(std::vector{theirs.region}));
    const auto order = shuffled(mine.bytes.size() / block, 1);
    return near_.make_transfer(direction, blocks_of(near_, mine.region, block), blocks_of(peer, theirs.region, block),
                               order, order, lease ? std::optional(peer.borrow(lease->token())) : std::nullopt);
  }

  // Shows what the far side has done to ThreadSanitizer, which cannot follow a socket or process_vm_writev.
  static Bytes settled(std::unique_ptr<Registered> memory) {
    memory->agent.deregister(memory->region, kPatience);
    memory->region = memory->agent.register_memory(memory->bytes.data(), memory->bytes.size());
    return memory->bytes;
  }

  Agent far_{"far", config_for({})};
  Agent near_{"near", config_for({GetParam()})};
};

INSTANTIATE_TEST_SUITE_P(Paths, AgentTest, testing::Values(Path::Local, Path::Shm, Path::Ucx, Path::Tcp), path_name);

TEST_P(AgentTest, ThreadsRegisterPostAndWaitAtOnce) {
  constexpr unsigned kThreads = 8;
  constexpr unsigned kRounds = 12;
  on_threads(kThreads, [this](unsigned number) {
    for (unsigned round = 0; round < kRounds; ++round) {
      const Bytes sent = noise(number * kRounds + round, kLength / 8);
      const bool read = round % 2 == 0;
      auto mine = std::make_unique<Registered>(near_, read ? Bytes(sent.size()) : sent);
      auto theirs = std::make_unique<Registered>(far_, read ? sent : Bytes(sent.size()));
      const Transfer transfer = pair_up(read ? Direction::Read : Direction::Write, *mine, *theirs, 256 << round % 9);
      transfer.post({.notification = "done"});
      if (number % 2 == 0) transfer.wait();
      while (!transfer.poll()) {
      }
      EXPECT_EQ(transfer.stats().path, GetParam());
      EXPECT_TRUE(settled(std::move(read ? mine : theirs)) == sent);
    }
  });
  size_t notified = 0;
  for (size_t taken = 1; notified < size_t{kThreads} * kRounds && taken > 0; notified += taken) {
    taken = far_.notifications(kPatience).size();
  }
  EXPECT_EQ(notified, kThreads * kRounds);
}

TEST_P(AgentTest, MemoryIsFreedInTheMiddleOfTransfers) {
  const Bytes sent = noise(1, kLength);
  on_threads(3, [&](unsigned number) {
    std::minstd_rand random(number + 1);
    for (unsigned round = 0; round < 30; ++round) {
      auto mine = std::make_unique<Registered>(near_, sent);
      auto theirs = std::make_unique<Registered>(far_, sent);
      const Transfer transfer =
          pair_up(random() % 2 == 0 ? Direction::Read : Direction::Write, *mine, *theirs, 512 << random() % 11);
      transfer.post();
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 1500));
      if (round % 3 == 0) transfer.cancel(kPatience);
      (random() % 2 == 0 ? mine : theirs).reset();
      EXPECT_TRUE(succeeds_or_fails_with({ErrorCode::Stale, ErrorCode::Cancelled}, transfer));
    }
  });
}

TEST_P(AgentTest, LeasesEndInEveryWayBesideTransfersOfBothPriorities) {
  constexpr unsigned kThreads = 3;
  constexpr unsigned kRounds = 20;
  std::atomic<size_t> reported{0};
  on_threads(kThreads, [&](unsigned number) {
    std::minstd_rand random(number + 1);
    const Registered mine(near_, Bytes(kLength));
    const Registered theirs(far_, Bytes(kLength));
    for (unsigned round = 0; round < kRounds; ++round) {
      const size_t block = 4096 << random() % 8;
      const Lease lease = far_.lend(shuffled(kLength / block, 2), round % 2 == 0 ? kPatience : Seconds(0.002));
      const Transfer transfer =
          pair_up(random() % 2 == 0 ? Direction::Read : Direction::Write, mine, theirs, block, lease);
      transfer.post({.priority = random() % 2 == 0 ? Priority::Bulk : Priority::Normal});
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
      if (round % 4 == 0) near_.find_peer("far")->borrow(lease.token()).give_back();
      reported += far_.returned_leases().size() + (lease.revoke(kPatience) ? 1 : 0);
      EXPECT_TRUE(succeeds_or_fails_with({ErrorCode::Stale}, transfer));
      transfer.release(kPatience);
    }
  });
  EXPECT_EQ(reported, kThreads * kRounds);
}

TEST(Discovery, ThreadsPublishFetchAndWithdrawAtOnce) {
  Config config = config_for({Path::Tcp});
  config.token = "a token for the tests";
  config.listener_port = 0;
  Agent hub("hub", config);
  const DiscoveryOptions at_hub{"127.0.0.1:" + std::to_string(*hub.listener_port()), "", kPatience};
  on_threads(4, [&](unsigned number) {
    for (unsigned round = 0; round < 5; ++round) {
      Agent spoke("spoke " + std::to_string(number), config);
      EXPECT_EQ(spoke.fetch_peer("", at_hub).name(), "hub");
      spoke.publish(at_hub);
      EXPECT_TRUE(hub.find_peer(spoke.name()));
      spoke.withdraw(at_hub);
      EXPECT_FALSE(hub.find_peer(spoke.name()));
    }
  });
}

TEST_P(AgentTest, EitherAgentMayCloseInTheMiddleOfTransfers) {
  for (unsigned round = 0; round < 20; ++round) {
    std::array memory{Bytes(kLength), Bytes(kLength)};
    std::array agents{std::make_unique<Agent>("a", config_for({GetParam()})),
                      std::make_unique<Agent>("b", config_for({}))};
    const Region mine = agents[0]->register_memory(memory[0].data(), kLength);
    const Region theirs = agents[1]->register_memory(memory[1].data(), kLength);
    const Peer peer = agents[0]->add_peer(agents[1]->metadata());
    const Transfer transfer =
        agents[0]->make_transfer(round % 4 < 2 ? Direction::Read : Direction::Write, blocks_of(*agents[0], mine, 1024),
                                 blocks_of(peer, theirs, 1024));
    std::promise<void> ended;
    transfer.post({.notification = "done"});
    transfer.on_end([&ended] { ended.set_value(); });
    std::this_thread::sleep_for(std::chrono::microseconds(round * 150));
    agents.at(round % 2).reset();
    memory.at(round % 2) = Bytes();
    ASSERT_EQ(ended.get_future().wait_for(kPatience), std::future_status::ready);
    EXPECT_TRUE(succeeds_or_fails_with({round % 2 == 0 ? ErrorCode::Cancelled : ErrorCode::PeerLost}, transfer));
  }
}

TEST_P(AgentTest, PeersComeAndGoBesideTransfers) {
  const Registered mine(near_, Bytes(64));
  const Registered theirs(far_, noise(1, 64));
  std::atomic<unsigned> done{0};
  on_threads(2, [&](unsigned number) {
    while (number == 0 && done < 100) {
      near_.remove_peer(near_.add_peer(far_.metadata()));
      // Twice in a row, to catch a connection that is still being made, but then long enough for one to come about.
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      near_.remove_peer(near_.add_peer(far_.metadata()));
      for (const unsigned before = done; done < std::min(before + 5, 100U);) std::this_thread::yield();
    }
    while (number == 1 && done < 100) {
      std::optional<Transfer> transfer;
      const auto error = error_of([&] {
        transfer = pair_up(Direction::Read, mine, theirs, 8);
        transfer->post();
        transfer->wait();
        ++done;
      });
      if (transfer) transfer->release(kPatience);
      EXPECT_TRUE(!error || error == ErrorCode::Stale);
    }
  });
  EXPECT_EQ(mine.bytes, theirs.bytes);
}

TEST_P(AgentTest, ADroppedHandleLetsItsTransferFinish) {
  const Registered mine(near_, noise(1, kLength));
  auto theirs = std::make_unique<Registered>(far_, Bytes(kLength));
  pair_up(Direction::Write, mine, *theirs, 4096).post({.notification = "done"});
  ASSERT_EQ(far_.notifications(kPatience).size(), 1);
  EXPECT_TRUE(settled(std::move(theirs)) == mine.bytes);
}

}  // namespace
}  // namespace tensorferry::test
