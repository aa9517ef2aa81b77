// The MoE exchange in plain values: arrays are addresses, with 0 for none.
#include "tensorferry/moe.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common.h"

namespace tensorferry::python {
namespace {

using moe::Exchange;
using moe::Handle;
using moe::Shape;
using moe::Stream;
using Ranks = std::vector<uint32_t>;
// The fields of moe::Tokens and moe::Arrivals, in order.
using TokenFields = std::array<uint64_t, 7>;
using ArrivalFields = std::array<uint64_t, 9>;

template <class Element = void>
Element* at(uint64_t address) {
  return reinterpret_cast<Element*>(address);
}

moe::Tokens to_tokens(const TokenFields& field) {
  return {field[0],
          at(field[1]),
          at(field[2]),
          at(field[3]),
          field[4] != 0,
          at<float>(field[5]),
          static_cast<moe::Format>(field[6])};
}

moe::Arrivals to_arrivals(const ArrivalFields& field) {
  return {field[0],
          at(field[1]),
          at(field[2]),
          at<int32_t>(field[3]),
          at<int32_t>(field[4]),
          at<int32_t>(field[5]),
          at<int64_t>(field[6]),
          at<int32_t>(field[7]),
          at<float>(field[8])};
}

// Each call runs Python code, so Ctrl-C interrupts a connect.
class PythonStore final : public moe::Store {
 public:
  explicit PythonStore(nb::object store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    const nb::gil_scoped_acquire held;
    store_.attr("set")(key, to_bytes(value));
  }

  std::optional<std::string> get(const std::string& key) override {
    const nb::gil_scoped_acquire held;
    const nb::object value = store_.attr("get")(key);
    if (value.is_none()) return std::nullopt;
    return std::string(view(nb::bytes(value)));
  }

  void remove(const std::string& key) override {
    const nb::gil_scoped_acquire held;
    store_.attr("remove")(key);
  }

 private:
  nb::object store_;
};

void construct_shape(Shape* storage, uint32_t ranks, uint32_t experts_per_rank, uint32_t hidden, uint32_t top_k,
                     uint32_t max_tokens, uint8_t layout, uint32_t alignment) {
  new (storage) Shape{ranks, experts_per_rank, hidden, top_k, max_tokens, static_cast<moe::Layout>(layout), alignment};
}

uint64_t buffer_bytes(const Shape& shape, unsigned in_flight, uint64_t message_bytes) {
  return moe::ExchangeOptions{.shape = shape, .message_bytes = message_bytes, .in_flight = in_flight}.buffer_bytes();
}

void construct_exchange(Exchange* storage, uint32_t rank, const Shape& shape, uint64_t message_bytes,
                        unsigned in_flight, std::optional<int> device, unsigned sm_budget, double timeout,
                        bool nan_for_missing, const nb::object& store, const std::string& name,
                        std::optional<bool> proxy, const std::map<std::string, std::string>& settings) {
  moe::ExchangeOptions options{rank,   shape,     message_bytes,    in_flight,
                               device, sm_budget, Seconds(timeout), nan_for_missing};
  if (!store.is_none()) options.store = std::make_shared<PythonStore>(store);
  options.name = name;
  if (proxy) options.link = *proxy ? moe::Link::Proxy : moe::Link::Mapped;
  options.config = config_with(settings);
  const WithoutGil released;
  new (storage) Exchange(options);
}

nb::list ranks(const Exchange& exchange) {
  nb::list reports;
  for (const moe::RankReport& report : without_gil([&] { return exchange.ranks(); })) {
    const auto proxy = report.link ? std::optional(report.link == moe::Link::Proxy) : std::nullopt;
    reports.append(nb::make_tuple(static_cast<int>(report.state), proxy, to_text(report.reason)));
  }
  return reports;
}

void connect(Exchange& exchange, const Ranks& ranks, Stream stream, bool active, double timeout) {
  exchange.connect(ranks, stream, active, Seconds(timeout));
}

void disconnect(Exchange& exchange, const Ranks& ranks, Stream stream) { exchange.disconnect(ranks, stream); }

void set_masked(Exchange& exchange, const Ranks& ranks, bool masked, Stream stream) {
  exchange.set_masked(ranks, masked, stream);
}

void set_timeout(Exchange& exchange, double timeout, Stream stream) { exchange.set_timeout(Seconds(timeout), stream); }

void read_mask(Exchange& exchange, uint64_t mask, Stream stream) { exchange.read_mask(at<int32_t>(mask), stream); }

Handle dispatch(Exchange& exchange, const Shape& shape, const TokenFields& tokens, uint64_t routing,
                const ArrivalFields& arrivals, Stream stream) {
  return exchange.dispatch(shape, to_tokens(tokens), at(routing), to_arrivals(arrivals), stream);
}

Handle send_dispatch(Exchange& exchange, const Shape& shape, const TokenFields& tokens, uint64_t routing, Stream stream,
                     bool rows_stay) {
  return exchange.send_dispatch(shape, to_tokens(tokens), at(routing), stream, rows_stay);
}

void count_dispatch(Exchange& exchange, const Handle& handle, uint64_t experts, uint64_t ranks, Stream stream) {
  exchange.count_dispatch(handle, at<int32_t>(experts), at<int32_t>(ranks), stream);
}

void receive_dispatch(Exchange& exchange, const Handle& handle, const ArrivalFields& arrivals, Stream stream) {
  exchange.receive_dispatch(handle, to_arrivals(arrivals), stream);
}

void combine(Exchange& exchange, const Handle& handle, uint64_t rows, uint32_t hidden, uint64_t out, uint64_t weights,
             Stream stream) {
  exchange.combine(handle, {at(rows), hidden}, {at(out), at<float>(weights)}, stream);
}

Handle send_combine(Exchange& exchange, const Handle& handle, uint64_t rows, uint32_t hidden, Stream stream,
                    bool rows_stay) {
  return exchange.send_combine(handle, {at(rows), hidden}, stream, rows_stay);
}

void receive_combine(Exchange& exchange, const Handle& handle, uint64_t out, uint64_t weights, Stream stream) {
  exchange.receive_combine(handle, {at(out), at<float>(weights)}, stream);
}

void store_set(moe::Store& store, const std::string& key, const nb::bytes& value) {
  without_gil([&, copy = std::string(view(value))] { store.set(key, copy); });
}

nb::object store_get(moe::Store& store, const std::string& key) {
  const std::optional<std::string> value = without_gil([&] { return store.get(key); });
  return value ? nb::object(to_bytes(*value)) : nb::none();
}

}  // namespace

void bind_moe(nb::module_& module) {
  nb::class_<Shape>(module, "MoeShape")
      .def("__init__", construct_shape)
      .def("max_rows", &Shape::max_rows)
      .def("routing_bytes", &Shape::routing_bytes)
      .def("message_bytes", &Shape::message_bytes)
      .def("buffer_bytes", buffer_bytes);
  const nb::class_<Handle> handle(module, "MoeHandle");

  nb::class_<moe::Store>(module, "Store")
      .def("set", store_set)
      .def("get", store_get)
      .def("remove", &moe::Store::remove, ReleaseGil());
  nb::class_<moe::StoreServer>(module, "StoreServer")
      .def(nb::init<const std::string&, uint16_t, const std::string&>(), ReleaseGil())
      .def("address", &moe::StoreServer::address);
  module.def("open_store", moe::open_store);

  nb::class_<Exchange>(module, "Exchange")
      .def("__init__", construct_exchange, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg())
      .def("device", &Exchange::device)
      .def("connect", connect, ReleaseGil())
      .def("disconnect", disconnect, ReleaseGil())
      .def("set_masked", set_masked, ReleaseGil())
      .def("set_timeout", set_timeout, ReleaseGil())
      .def("read_mask", read_mask, ReleaseGil())
      .def("ranks", ranks)
      .def("check", &Exchange::check, ReleaseGil())
      .def("close", &Exchange::close, ReleaseGil())
      .def("dispatch", dispatch, ReleaseGil())
      .def("send_dispatch", send_dispatch, ReleaseGil())
      .def("count_dispatch", count_dispatch, ReleaseGil())
      .def("receive_dispatch", receive_dispatch, ReleaseGil())
      .def("combine", combine, ReleaseGil())
      .def("send_combine", send_combine, ReleaseGil())
      .def("receive_combine", receive_combine, ReleaseGil());
}

}  // namespace tensorferry::python
