// The exchange's threads, links and memory under the sanitizers. The Python tests cover its layouts and arithmetic.
#include "tensorferry/moe.h"

#include <cstring>
#include <future>
#include <thread>

#include "support.h"

namespace tensorferry::test {
namespace {

constexpr uint32_t kRanks = 3;
constexpr uint32_t kTokens = 20;
constexpr std::array<uint32_t, kRanks> kEveryone{0, 1, 2};

struct alignas(16) Vector : std::array<uint16_t, 8> {};
using Vectors = std::vector<Vector>;

// Experts hand back what they get, and every token has one of them, so a sum is its token or else zero.
class Batch {
 public:
  Batch(const moe::Shape& shape, unsigned seed, bool exposes = false)
      : shape_(shape),
        exposes_(exposes),
        tokens_(kTokens * vectors_per_row()),
        sums_(tokens_.size()),
        arrived_(shape.max_rows() * vectors_per_row()),
        routing_(shape.routing_bytes() / sizeof(Vector) + 1) {
    std::minstd_rand random(seed + 1);
    for (Vector& vector : tokens_) vector.fill(0x3c00 + random() % 0x800);
    for (int32_t& id : ids_) id = static_cast<int32_t>(random() % (kRanks * shape.experts_per_rank));
    weights_.fill(1);
  }

  void send_dispatch(moe::Exchange& exchange) {
    const moe::Tokens tokens{
        .count = kTokens, .rows = to_send(exchange, tokens_), .ids = ids_.data(), .weights = weights_.data()};
    handle_ = exchange.send_dispatch(shape_, tokens, routing_.data(), 0);
  }

  void send_combine(moe::Exchange& exchange) {
    exchange.receive_dispatch(*handle_, {.capacity = shape_.max_rows(), .rows = arrived_.data()}, 0);
    handle_ = exchange.send_combine(*handle_, {.rows = to_send(exchange, arrived_)}, 0);
  }

  void finish(moe::Exchange& exchange) {
    const float* weights = shape_.layout == moe::Layout::ExpertMajor ? weights_.data() : nullptr;
    exchange.receive_combine(*handle_, {sums_.data(), weights}, 0);
    const std::vector<moe::RankReport> reports = exchange.ranks();
    for (size_t i = 0; i < sums_.size(); ++i) {
      const moe::RankState host = reports[ids_[i / vectors_per_row()] / shape_.experts_per_rank].state;
      ASSERT_EQ(sums_[i], host == moe::RankState::Active ? tokens_[i] : Vector{});
    }
  }

 private:
  size_t vectors_per_row() const { return shape_.hidden / 8; }

  const void* to_send(moe::Exchange& exchange, const Vectors& rows) const {
    const size_t bytes = rows.size() * sizeof(Vector);
    return exposes_ ? std::memcpy(exchange.send_buffer(bytes, 0).get(), rows.data(), bytes) : rows.data();
  }

  moe::Shape shape_;
  bool exposes_;
  Vectors tokens_, sums_, arrived_, routing_;
  std::array<int32_t, kTokens> ids_{};
  std::array<float, kTokens> weights_{};
  std::optional<moe::Handle> handle_;
};

class Exchanges : public testing::TestWithParam<moe::Link> {
 protected:
  void start(uint32_t rank) {
    Config config = config_for({Path::Shm, Path::Tcp});
    config.copy_threads = 2;
    config.moe_send_buffer_mib = 2;
    exchanges_[rank] = std::make_unique<moe::Exchange>(moe::ExchangeOptions{.rank = rank,
                                                                            .shape = shape_,
                                                                            .device = moe::kCpu,
                                                                            .timeout = kPatience,
                                                                            .store = moe::open_store(store_.address()),
                                                                            .link = GetParam(),
                                                                            .config = config});
  }

  template <class Action>
  void on_ranks_below(uint32_t end, Action action) {
    std::vector<std::future<void>> running;
    running.reserve(end);
    for (uint32_t rank = 0; rank < end; ++rank) {
      running.push_back(std::async(std::launch::async, [&, rank] { action(*exchanges_[rank], rank); }));
    }
    for (std::future<void>& each : running) each.get();
  }

  void start_all() {
    for (const uint32_t rank : kEveryone) start(rank);
    on_ranks_below(kRanks, [](moe::Exchange& exchange, uint32_t) { exchange.connect(kEveryone, 0); });
  }

  // With two batches in flight, and random delays.
  void play(uint32_t ranks, unsigned rounds, bool exposes = false) {
    on_ranks_below(ranks, [&](moe::Exchange& exchange, uint32_t rank) {
      std::minstd_rand random(rank + 1);
      for (unsigned round = 0; round < rounds; ++round) {
        std::array batches{Batch(shape_, random(), exposes), Batch(shape_, random(), exposes)};
        for (const auto step : {&Batch::send_dispatch, &Batch::send_combine, &Batch::finish}) {
          for (Batch& batch : batches) {
            if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
            (batch.*step)(exchange);
          }
        }
      }
    });
  }

  moe::Shape shape_{.ranks = kRanks, .experts_per_rank = 2, .hidden = 16, .top_k = 1, .max_tokens = kTokens};
  moe::StoreServer store_;
  std::array<std::unique_ptr<moe::Exchange>, kRanks> exchanges_;
};

TEST_P(Exchanges, TwoBatchesInFlightNeverDrift) {
  start_all();
  for (const auto layout : {moe::Layout::ExpertMajor, moe::Layout::RankMajor, moe::Layout::Flat, moe::Layout::Packed}) {
    shape_.layout = layout;
    play(kRanks, 100);
  }
  for (const auto& exchange : exchanges_) EXPECT_EQ(error_of([&] { exchange->check(); }), std::nullopt);
}

TEST_P(Exchanges, TwoBatchesInFlightTakeTurnsWithTheSendBuffers) {
  start_all();
  play(kRanks, 100, true);
  for (const auto& exchange : exchanges_) EXPECT_EQ(error_of([&] { exchange->check(); }), std::nullopt);
}

TEST_P(Exchanges, HelperThreadsShareLargeBatches) {
  shape_ = {kRanks, 2, moe::kMaxHidden, 1, kTokens};
  start_all();
  play(kRanks, 2);
}

TEST_P(Exchanges, ASilentRankIsMaskedAndReplaced) {
  start_all();
  play(kRanks, 3);
  for (const uint32_t rank : {0, 1}) exchanges_[rank]->set_timeout(Seconds(1), 0);
  play(2, 3);
  EXPECT_EQ(error_of([&] { exchanges_[0]->check(); }), ErrorCode::Timeout);
  EXPECT_EQ(exchanges_[0]->ranks()[1].state, moe::RankState::Active);

  const std::unique_ptr<moe::Exchange> late = std::move(exchanges_[2]);
  start(2);
  on_ranks_below(kRanks, [](moe::Exchange& exchange, uint32_t rank) {
    exchange.set_timeout(kPatience, 0);
    exchange.connect(std::span(kEveryone).subspan(rank == 2 ? 0 : 2), 0);
  });
  Batch stray(shape_, 7);
  stray.send_dispatch(*late);
  play(kRanks, 3);
  for (const moe::RankReport& report : exchanges_[0]->ranks()) EXPECT_EQ(report.state, moe::RankState::Active);
}

TEST_P(Exchanges, ALookupTakesLiveReplicasAndNamesAnExpertWithoutOne) {
  start_all();
  moe::Exchange& exchange = *exchanges_[0];
  const std::array<int64_t, 6> table{0, -1, 1, 0, 2, 1};
  EXPECT_EQ(error_of([&] { exchange.set_placement({3, 2, table}, 0); }), ErrorCode::InvalidArgument);
  exchange.set_placement({3, 1, table}, 0);
  using Ids = std::array<int32_t, 6>;
  const auto slots_of = [&](Ids ids) {
    exchange.find_slots({.tokens = 2, .top_k = 3, .ids = ids.data()}, ids.data(), 0);
    return ids;
  };
  EXPECT_EQ(slots_of({0, 1, 2, 0, 1, -1}), (Ids{0, 2, 4, 3, 5, -1}));
  EXPECT_EQ(error_of([&] { exchange.check(); }), std::nullopt);
  exchange.set_masked(std::span(kEveryone).subspan(2), true, 0);
  EXPECT_EQ(slots_of({0, 1, 2, 0, 1, -1}), (Ids{0, 2, 4, 3, 2, -1}));
  EXPECT_EQ(error_of([&] { exchange.check(); }), ErrorCode::PeerLost);
  std::array<int64_t, 3> load{};
  exchange.read_load(load.data(), false, 0);
  EXPECT_EQ(load, (std::array<int64_t, 3>{4, 4, 2}));
}

INSTANTIATE_TEST_SUITE_P(Links, Exchanges, testing::Values(moe::Link::Mapped, moe::Link::Proxy));

}  // namespace
}  // namespace tensorferry::test
