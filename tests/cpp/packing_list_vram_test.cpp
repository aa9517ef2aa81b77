#include "memory/packing_list.h"

#include <deque>
#include <random>

#include "support.h"

namespace tensorferry::detail {
namespace {

// The list only does arithmetic on its addresses, so they need no memory.
class PackingListTest : public testing::Test {
 protected:
  using Copies = std::vector<std::array<uint64_t, 3>>;
  static constexpr uint64_t kPool = uint64_t{0x7f} << 40;
  static constexpr uint64_t kStaging = uint64_t{3} << 32;

  void add(const AddressScale& scale, uint32_t length, const std::vector<uint32_t>& offsets, uint64_t staged,
           bool gathering) {
    PieceGroups& pieces = kept_.emplace_back();
    pieces.add(scale, length, {reinterpret_cast<const char*>(offsets.data()), offsets.size() * sizeof(uint32_t)});
    list_.add({&pieces, staged, gathering});
    for (const uint32_t offset : offsets) {
      const uint64_t piece = scale.address(offset);
      expected_.push_back({gathering ? staged : piece, gathering ? piece : staged, length});
      staged += length;
    }
  }

  Copies listed() const {
    const CopyList list = list_.list();
    Copies copies;
    for (uint32_t i = 0; i < list.count; ++i)
      copies.push_back({list[i].destination(), list[i].source(), list[i].length()});
    return copies;
  }

  std::deque<PieceGroups> kept_;
  PackingList list_{start_gpu(0)};
  Copies expected_;
};

TEST_F(PackingListTest, BlocksOfSeveralLayersHaveNarrowEntries) {
  for (const uint64_t layer : {40, 0, 79})
    add({kPool + (layer << 30), 9}, 512, {7, 1 << 20, 0}, kStaging + layer * kMiB, true);
  EXPECT_TRUE(list_.list().narrow);
  EXPECT_EQ(listed(), expected_);
}

TEST_F(PackingListTest, AnyMixtureIsListedExactly) {
  std::mt19937_64 random(1);
  const auto seldom = [&](uint64_t usual, uint64_t other) { return random() % 8 == 0 ? other : usual; };
  std::array<unsigned, 2> rounds_by_form{};
  for (unsigned round = 0; round < 2000; ++round) {
    list_.clear();
    expected_.clear();
    const uint64_t length = 1 + (random() % 4096 | ((1 << random() % 12) - 1));
    for (unsigned packing = 0; packing < 3; ++packing) {
      const AddressScale scale{kPool + seldom(0, random() >> (24 + random() % 40) << random() % 2),
                               static_cast<unsigned>(seldom(9, random() % 16))};
      std::vector<uint32_t> offsets(1 + random() % 200);
      for (uint32_t& offset : offsets) offset = random() % 1000;
      offsets.back() = seldom(1, random());
      add(scale, seldom(length, 1 + random() % 4096), offsets, kStaging + seldom(packing * kMiB, random() >> 22),
          seldom(round, round + 1) % 2 == 0);
    }
    ASSERT_EQ(listed(), expected_) << "in round " << round;
    ++rounds_by_form.at(list_.list().narrow ? 1 : 0);
  }
  EXPECT_GT(std::ranges::min(rounds_by_form), 100U);
}

}  // namespace
}  // namespace tensorferry::detail
