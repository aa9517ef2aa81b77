#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"

namespace tensorferry::detail {

// Label pairs as Prometheus's text format spells them, without the braces. Any bytes stay one value.
std::string spell_labels(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs);

class Histogram {
 public:
  // The bounds rise, and must outlive it.
  explicit Histogram(std::span<const double> bounds) : bounds_(bounds), counts_(bounds.size() + 1) {}
  // With a count for each bound's own bucket, and one for the rest.
  Histogram(std::span<const double> bounds, std::span<const uint64_t> counts, double sum)
      : bounds_(bounds), counts_(counts.begin(), counts.end()), sum_(sum) {}

  void observe(double value);

 private:
  friend class Samples;
  std::span<const double> bounds_;
  std::vector<uint64_t> counts_;
  double sum_ = 0;
};

// The figures of one scrape. Those with the same name and labels add up, since agents may share a name.
class Samples {
 public:
  // A name that ends in _total is a counter's, and any other a gauge's.
  void add(std::string_view name, std::string_view help, std::string_view labels, double value);
  void add(std::string_view name, std::string_view help, std::string_view labels, const Histogram& histogram);

  void add(const Samples& others);
  // Adds what each series of `now` has gained since `before`. One that has fallen adds nothing.
  void add_increase(const Samples& now, const Samples& before);

  Samples gauges() const;
  // The counters and histograms, by the value of their first label, which names their agent or exchange.
  std::map<std::string, Samples> counters_by_owner() const;

  // Between the processes that share an endpoint. decode() throws for bytes that are damaged, and leaves what follows.
  std::string encode() const;
  static Samples decode(WireReader& reader);
  static Samples decode(std::string_view encoded);

  std::string to_text() const;

 private:
  struct Family {
    std::string type;
    std::string help;
    // In the order they came, which keeps a histogram's buckets rising.
    std::vector<std::pair<std::string, double>> series;
    std::map<std::string, size_t> places;

    void add(const std::string& name, double value);
    double value_of(const std::string& name) const;
  };

  Family& family(std::string_view name, std::string_view type, std::string_view help);

  std::map<std::string, Family> families_;
};

}  // namespace tensorferry::detail
