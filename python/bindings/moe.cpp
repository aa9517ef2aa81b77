// The MoE exchange in plain values: arrays are addresses, with 0 for none.
#include "tensorferry/moe.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "moe/private_calls.h"
#include "moe/waiting.h"

namespace tensorferry::python {
namespace {

using detail::moe::Interrupted;
using detail::moe::PrivateCalls;
using moe::Exchange;
using moe::Handle;
using moe::Shape;
using moe::Stream;
using Ranks = std::vector<uint32_t>;
// The fields of these structs, in order, with those of a nested one in its place.
using TokenFields = std::array<int64_t, 14>;
using ArrivalFields = std::array<int64_t, 11>;
using ResultFields = std::array<int64_t, 12>;
using SumFields = std::array<int64_t, 5>;

template <class Element = void>
Element* at(uint64_t address) {
  return reinterpret_cast<Element*>(address);
}

// A size that is too large stays too large.
uint32_t to_size(int64_t field) { return static_cast<uint32_t>(std::min<uint64_t>(field, UINT32_MAX)); }

moe::Tokens to_tokens(const TokenFields& field) {
  return {.count = static_cast<uint64_t>(field[0]),
          .rows = at(field[1]),
          .scales = at(field[2]),
          .ids = at(field[3]),
          .wide_ids = field[4] != 0,
          .weights = at<float>(field[5]),
          .format = static_cast<moe::Format>(field[6]),
          .row_bytes = to_size(field[7]),
          .scale_count = to_size(field[8]),
          .scale_size = to_size(field[9]),
          .scale_strides = moe::ScaleStrides{field[10], field[11]},
          .global_scale = at<float>(field[12]),
          .sm_budget = to_size(field[13])};
}

moe::Arrivals to_arrivals(const ArrivalFields& field) {
  return {.capacity = static_cast<uint64_t>(field[0]),
          .rows = at(field[1]),
          .scales = at(field[2]),
          .expert_counts = at<int32_t>(field[3]),
          .rank_counts = at<int32_t>(field[4]),
          .source_tokens = at<int32_t>(field[5]),
          .ranges = at<int64_t>(field[6]),
          .ids = at<int32_t>(field[7]),
          .weights = at<float>(field[8]),
          .row_weights = at<float>(field[9]),
          .tiled_scales = field[10] != 0};
}

moe::Results to_results(const ResultFields& field) {
  return {.rows = at(field[0]),
          .hidden = to_size(field[1]),
          .type = static_cast<moe::ResultType>(field[2]),
          .as_fp8 = field[3] != 0,
          .scales = at<float>(field[4]),
          .unweighted = field[5] != 0,
          .carries_weights = field[6] != 0,
          .carried_weights = at<float>(field[7]),
          .signals = {at<uint32_t>(field[8]), static_cast<uint32_t>(field[9]), to_size(field[10])},
          .sm_budget = to_size(field[11])};
}

moe::Sums to_sums(const SumFields& field) {
  return {.rows = at(field[0]),
          .weights = at<float>(field[1]),
          .biases = {at(field[2]), at(field[3])},
          .carried_weights = at<float>(field[4])};
}

// For a thread that is within WithoutGil.
class WithGil {
 public:
  WithGil() {
    PyThreadState* state = PyGILState_GetThisThreadState();
    while (state == nullptr) pause();  // The interpreter is gone.
    unless_python_has_ended([state] { PyEval_RestoreThread(state); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyEval_SaveThread(); }
};

void run_signal_handlers() {
  if (gettid() != getpid()) return;  // Python runs them on its main thread alone, so others need not queue for the GIL.
  const WithGil held;
  if (PyErr_CheckSignals() != 0) throw Interrupted{std::make_exception_ptr(nb::python_error())};
}

void raise_cause_of_interrupt(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    try {
      std::rethrow_exception(thrown);
    } catch (const Interrupted& interrupted) {
      std::rethrow_exception(interrupted.cause);
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
}

class PythonStore final : public moe::Store {
 public:
  explicit PythonStore(nb::object store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    const WithGil held;
    call("set", key, to_bytes(value));
  }

  std::optional<std::string> get(const std::string& key) override {
    const WithGil held;
    const nb::object value = call("get", key);
    if (value.is_none()) return std::nullopt;
    return std::string(view(nb::bytes(value)));
  }

  void remove(const std::string& key) override {
    const WithGil held;
    call("remove", key);
  }

 private:
  nb::object call(const char* method, const std::string& key, nb::handle value = {}) const {
    const nb::str name(method);
    const nb::object text = nb::cast(key);
    PyObject* result = unless_python_has_ended(
        [&] { return PyObject_CallMethodObjArgs(store_.ptr(), name.ptr(), text.ptr(), value.ptr(), nullptr); });
    if (result == nullptr) throw nb::python_error();
    return nb::steal(result);
  }

  nb::object store_;
};

// How far a dispatch or a combine has come. Python makes it beforehand, because Ctrl-C may strike as a call returns and
// take its result.
struct Progress {
  std::optional<Handle> sent;
  std::atomic<bool> is_sent{false};
  std::atomic<bool> is_received{false};

  void record_send(Handle handle) {
    sent = std::move(handle);
    is_sent = true;
  }

  const Handle& handle() const {
    if (!is_sent || !sent) throw Error(ErrorCode::InvalidArgument, "the handle's call has sent nothing");
    return *sent;
  }

  template <class Call>
  void record_whole(Call call) {
    try {
      call();
    } catch (const Interrupted& interrupted) {
      if (interrupted.sent) record_send(*interrupted.sent);
      throw;
    }
    is_sent = is_received = true;
  }
};

void construct_shape(Shape* storage, uint32_t ranks, uint32_t experts_per_rank, uint32_t hidden, uint32_t top_k,
                     uint32_t max_tokens, uint8_t layout, uint32_t alignment, uint32_t tokens_per_round) {
  new (storage) Shape{ranks,     experts_per_rank, hidden, top_k, max_tokens, static_cast<moe::Layout>(layout),
                      alignment, tokens_per_round};
}

uint64_t buffer_bytes(const Shape& shape, unsigned in_flight, uint64_t message_bytes) {
  return moe::ExchangeOptions{.shape = shape, .message_bytes = message_bytes, .in_flight = in_flight}.buffer_bytes();
}

void construct_exchange(Exchange* storage, uint32_t rank, const Shape& shape, uint64_t message_bytes,
                        unsigned in_flight, std::optional<int> device, unsigned sm_budget, double timeout,
                        bool nan_for_missing, const nb::object& store, const std::string& name,
                        std::optional<uint8_t> link, bool allow_fabric,
                        const std::map<std::string, std::string>& settings) {
  moe::ExchangeOptions options{rank,   shape,     message_bytes,    in_flight,
                               device, sm_budget, Seconds(timeout), nan_for_missing};
  if (!store.is_none()) options.store = std::make_shared<PythonStore>(store);
  options.name = name;
  if (link) options.link = static_cast<moe::Link>(*link);
  options.allow_fabric = allow_fabric;
  options.config = config_with(settings);
  const WithoutGil released;
  new (storage) Exchange(options);
}

nb::list ranks(const Exchange& exchange) {
  nb::list reports;
  for (const moe::RankReport& report : without_gil([&] { return exchange.ranks(); })) {
    const auto link = report.link ? std::optional(static_cast<int>(*report.link)) : std::nullopt;
    reports.append(nb::make_tuple(static_cast<int>(report.state), link, to_text(report.reason)));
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

void set_placement(Exchange& exchange, const std::vector<int64_t>& table, uint32_t layers, uint32_t experts,
                   Stream stream) {
  exchange.set_placement({experts, layers, table}, stream);
}

void find_slots(Exchange& exchange, uint64_t tokens, int64_t top_k, uint64_t ids, bool wide_ids, uint32_t layer,
                uint64_t slots, Stream stream) {
  exchange.find_slots({tokens, to_size(top_k), at(ids), wide_ids, layer}, at(slots), stream);
}

void read_load(Exchange& exchange, uint64_t load, bool reset, Stream stream) {
  exchange.read_load(at<int64_t>(load), reset, stream);
}

struct SendBuffer {
  std::shared_ptr<void> memory;
};

SendBuffer send_buffer(Exchange& exchange, uint64_t bytes, Stream stream) {
  return {exchange.send_buffer(bytes, stream)};
}

void dispatch(Exchange& exchange, Progress& progress, const Shape& shape, const TokenFields& tokens, uint64_t routing,
              const ArrivalFields& arrivals, Stream stream) {
  progress.record_whole(
      [&] { progress.sent = exchange.dispatch(shape, to_tokens(tokens), at(routing), to_arrivals(arrivals), stream); });
}

void send_dispatch(Exchange& exchange, Progress& progress, const Shape& shape, const TokenFields& tokens,
                   uint64_t routing, Stream stream, uint64_t output_rows, bool rows_stay) {
  progress.record_send(
      PrivateCalls::send_dispatch(exchange, shape, to_tokens(tokens), at(routing), stream, rows_stay, at(output_rows)));
}

void count_dispatch(Exchange& exchange, const Progress& progress, uint64_t experts, uint64_t ranks, Stream stream) {
  exchange.count_dispatch(progress.handle(), at<int32_t>(experts), at<int32_t>(ranks), stream);
}

void receive_dispatch(Exchange& exchange, Progress& progress, const ArrivalFields& arrivals, Stream stream) {
  exchange.receive_dispatch(progress.handle(), to_arrivals(arrivals), stream);
  progress.is_received = true;
}

void repeat_dispatch(Exchange& exchange, Progress& progress, const Progress& dispatch, const TokenFields& tokens,
                     const ArrivalFields& arrivals, Stream stream) {
  progress.record_whole(
      [&] { exchange.repeat_dispatch(dispatch.handle(), to_tokens(tokens), to_arrivals(arrivals), stream); });
}

void send_repeated_dispatch(Exchange& exchange, Progress& progress, const Progress& dispatch, const TokenFields& tokens,
                            Stream stream, uint64_t output_rows) {
  progress.record_send(
      PrivateCalls::send_repeated_dispatch(exchange, dispatch.handle(), to_tokens(tokens), stream, at(output_rows)));
}

void restore_dispatch(Exchange& exchange, Progress& progress, const Shape& shape, uint64_t routing, uint32_t tokens,
                      uint32_t capacity, bool has_weights) {
  progress.record_send(PrivateCalls::restore(exchange, {shape, at(routing), tokens, capacity, has_weights}));
  progress.is_received = true;
}

// In the order of the members of an IdCopy, or of a RunningSum.
using SummaryPart = std::array<uint64_t, 5>;

void summarize(Exchange& exchange, const SummaryPart& sent_ids, const SummaryPart& received_ids,
               const SummaryPart& ranks, const SummaryPart& experts, Stream stream) {
  const auto to_copy = [](const SummaryPart& fields) {
    return detail::moe::IdCopy{at(fields[0]), at(fields[1]), static_cast<uint32_t>(fields[2]), fields[3] != 0,
                               fields[4] != 0};
  };
  const auto to_sum = [](const SummaryPart& fields) {
    return detail::moe::RunningSum{at<int32_t>(fields[0]), at<int32_t>(fields[1]), static_cast<uint32_t>(fields[2]),
                                   static_cast<uint32_t>(fields[3]), fields[4] != 0};
  };
  PrivateCalls::summarize(exchange, {to_copy(sent_ids), to_copy(received_ids), to_sum(ranks), to_sum(experts)}, stream);
}

void combine(Exchange& exchange, Progress& progress, const Progress& dispatch, const ResultFields& results,
             const SumFields& sums, Stream stream) {
  progress.record_whole([&] { exchange.combine(dispatch.handle(), to_results(results), to_sums(sums), stream); });
}

void send_combine(Exchange& exchange, Progress& progress, const Progress& dispatch, const ResultFields& results,
                  uint64_t weights, Stream stream, uint64_t output_rows, bool rows_stay) {
  progress.record_send(PrivateCalls::send_combine(exchange, dispatch.handle(), to_results(results), stream, rows_stay,
                                                  at<float>(weights), at(output_rows)));
}

void receive_combine(Exchange& exchange, Progress& progress, const SumFields& sums, Stream stream) {
  exchange.receive_combine(progress.handle(), to_sums(sums), stream);
  progress.is_received = true;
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
  detail::moe::set_interrupt_check(run_signal_handlers);
  nb::register_exception_translator(raise_cause_of_interrupt);
  nb::class_<Shape>(module, "MoeShape")
      .def("__init__", construct_shape)
      .def("max_rows", &Shape::max_rows)
      .def("routing_bytes", &Shape::routing_bytes)
      .def("message_bytes", &Shape::message_bytes)
      .def("buffer_bytes", buffer_bytes);
  nb::class_<Progress>(module, "MoeProgress")
      .def(nb::init<>())
      .def("is_sent", [](const Progress& self) { return self.is_sent.load(); })
      .def("is_received", [](const Progress& self) { return self.is_received.load(); });

  nb::class_<SendBuffer>(module, "MoeSendBuffer").def("address", [](const SendBuffer& self) {
    return reinterpret_cast<uintptr_t>(self.memory.get());
  });

  nb::class_<moe::Store>(module, "Store")
      .def("set", store_set)
      .def("get", store_get)
      .def("remove", &moe::Store::remove, ReleaseGil());
  nb::class_<moe::StoreServer>(module, "StoreServer")
      .def(nb::init<const std::string&, uint16_t, const std::string&>(), ReleaseGil())
      .def("address", &moe::StoreServer::address);
  module.def("open_store", moe::open_store);
  module.def("drain_stream", detail::moe::drain_stream, ReleaseGil());

  nb::class_<Exchange>(module, "Exchange")
      .def("__init__", construct_exchange, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("device", &Exchange::device)
      .def("connect", connect, ReleaseGil())
      .def("disconnect", disconnect, ReleaseGil())
      .def("set_masked", set_masked, ReleaseGil())
      .def("set_timeout", set_timeout, ReleaseGil())
      .def("read_mask", read_mask, ReleaseGil())
      .def("set_placement", set_placement, ReleaseGil())
      .def("find_slots", find_slots, ReleaseGil())
      .def("read_load", read_load, ReleaseGil())
      .def("ranks", ranks)
      .def("check", &Exchange::check, ReleaseGil())
      .def("close", &Exchange::close, ReleaseGil())
      .def("send_buffer", send_buffer, ReleaseGil())
      .def("dispatch", dispatch, ReleaseGil())
      .def("send_dispatch", send_dispatch, ReleaseGil())
      .def("count_dispatch", count_dispatch, ReleaseGil())
      .def("receive_dispatch", receive_dispatch, ReleaseGil())
      .def("repeat_dispatch", repeat_dispatch, ReleaseGil())
      .def("send_repeated_dispatch", send_repeated_dispatch, ReleaseGil())
      .def("restore_dispatch", restore_dispatch, ReleaseGil())
      .def("summarize", summarize, ReleaseGil())
      .def("combine", combine, ReleaseGil())
      .def("send_combine", send_combine, ReleaseGil())
      .def("receive_combine", receive_combine, ReleaseGil());
}

}  // namespace tensorferry::python
