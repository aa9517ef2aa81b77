// A quick, seeded pass over what `make fuzz` explores.
#include "../fuzz/targets.h"
#include "support.h"

namespace tensorferry::fuzz {
namespace {

TEST(Parsers, AcceptTheirSeedsAndSurviveDamageToThem) {
  std::minstd_rand random(1);
  for (const std::string& seed : seeds()) {
    SCOPED_TRACE(static_cast<int>(seed[0]));
    ASSERT_TRUE(parse(seed));
    unsigned refused = 0;
    for (unsigned round = 0; round < 1000; ++round) {
      std::string input = seed.substr(0, round % 4 == 0 ? 2 + random() % seed.size() : seed.size());
      for (unsigned left = 1 + round % 3; left > 0; --left) {
        input[1 + random() % (input.size() - 1)] = static_cast<char>(round % 5 == 0 ? 0xff : random());
      }
      refused += parse(input) ? 0 : 1;
    }
    EXPECT_GT(refused, 20);
  }
}

}  // namespace
}  // namespace tensorferry::fuzz
