#include "base/samples.h"

#include <gtest/gtest.h>

#include "tensorferry/error.h"

namespace tensorferry::detail {
namespace {

TEST(Samples, ALabelKeepsTextAndSpellsOutOtherBytes) {
  EXPECT_EQ(spell_labels({{"a", "é🙂\"\\"}, {"b", "\n\xff\xed\xa0\x80\xe6\xa8"}}),
            R"(a="é🙂\"\\",b="\\x0a\\xff\\xed\\xa0\\x80\\xe6\\xa8")");
}

TEST(Samples, ThoseOfAnotherProcessAddUpWholeOrNotAtAll) {
  const std::vector<double> bounds{1, 10};
  Histogram histogram(bounds);
  for (const double value : {1.0, 2.0, 50.0}) histogram.observe(value);
  Samples samples;
  samples.add("h", "Help.", "a=\"b\"", histogram);
  const std::string encoded = samples.encode();
  for (size_t length = 0; length < encoded.size(); ++length)
    EXPECT_THROW(samples.merge(encoded.substr(0, length)), Error);
  samples.merge(encoded);
  EXPECT_EQ(samples.to_text(), R"(# HELP h Help.
# TYPE h histogram
h_bucket{a="b",le="1"} 2
h_bucket{a="b",le="10"} 4
h_bucket{a="b",le="+Inf"} 6
h_sum{a="b"} 106
h_count{a="b"} 6
)");
}

}  // namespace
}  // namespace tensorferry::detail
