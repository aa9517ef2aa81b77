// tensorferry._core: the C++ API in plain values. The Python package adds the types and the conveniences.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "common.h"
#include "end_queue.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::python {
namespace {

using RegionTuple = std::tuple<uint64_t, uint64_t, bool, uint64_t>;

RegionTuple to_tuple(const Region& region) {
  return {region.address, region.length, region.type == MemoryType::Vram, region.generation};
}

MemoryType memory_type(bool vram) { return vram ? MemoryType::Vram : MemoryType::Dram; }

std::optional<MemoryType> memory_type(std::optional<bool> vram) {
  return vram ? std::optional(memory_type(*vram)) : std::nullopt;
}

Region from_tuple(const RegionTuple& tuple) {
  const auto [address, length, vram, generation] = tuple;
  return {address, length, memory_type(vram), generation};
}

void raise_as_python_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      const nb::object type = nb::module_::import_("tensorferry._errors").attr("Error");
      const nb::object raised =
          type(static_cast<int>(error.code()), to_text(error.what()), static_cast<int>(error.reason()));
      PyErr_SetObject(type.ptr(), raised.ptr());
    } catch (nb::python_error& raised_meanwhile) {
      raised_meanwhile.restore();  // Such as Ctrl-C, which nanobind would turn into a RuntimeError.
    }
  }
}

template <class Owner>
PieceList prepare(const Owner& owner, const RunTable& table, std::optional<bool> vram) {
  const WithoutGil released;
  try {
    return owner.prepare(read_runs(table, true), memory_type(vram));
  } catch (const Error&) {
    // Unfolded, the error names the row as the caller counts it.
    return owner.prepare(read_runs(table, false), memory_type(vram));
  }
}

void post(const Transfer& transfer, const std::optional<nb::bytes>& notification, std::optional<uintptr_t> stream,
          std::optional<double> deadline, bool bulk) {
  PostOptions options{.after_stream = stream, .priority = bulk ? Priority::Bulk : Priority::Normal};
  if (notification) options.notification = view(*notification);
  if (deadline) options.deadline = Seconds(*deadline);
  const WithoutGil released;
  transfer.post(std::move(options));
}

auto stats(const Transfer& transfer) {
  const TransferStats stats = transfer.stats();
  return std::tuple(stats.path ? std::optional(to_string(*stats.path)) : std::nullopt, stats.bytes, stats.pieces,
                    Seconds(stats.posted_at.time_since_epoch()).count(), stats.post_time.count(),
                    stats.duration.count(), stats.transport, stats.indirect_bytes, stats.staged_bytes,
                    stats.host_staged_bytes);
}

nb::class_<Transfer> bind_transfer(nb::module_& module) {
  nb::class_<Transfer> transfer(module, "Transfer");
  transfer.def("post", post, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg() = false)
      .def("poll", &Transfer::poll, ReleaseGil())
      .def("wait_for",
           [](const Transfer& self, double timeout) {
             return until_interrupted([&] { return self.wait_for(Seconds(timeout)); });
           })
      .def("cancel",
           [](const Transfer& self, double timeout) { until_interrupted([&] { self.cancel(Seconds(timeout)); }); })
      .def("release",
           [](const Transfer& self, double timeout) { until_interrupted([&] { self.release(Seconds(timeout)); }); })
      .def("descriptor", &Transfer::descriptor)
      .def("stats", stats);

  nb::class_<EndQueue>(module, "EndQueue")
      .def(nb::init<>())
      .def("descriptor", &EndQueue::descriptor)
      .def("take", &EndQueue::take);
  nb::class_<EndWaiters>(module, "EndWaiters")
      .def(nb::init<Transfer>())
      .def("add", &EndWaiters::add)
      .def("remove", &EndWaiters::remove);
  return transfer;
}

auto peer_regions(const Peer& peer) {
  std::vector<RegionTuple> regions;
  for (const Region& region : peer.regions()) regions.push_back(to_tuple(region));
  return regions;
}

nb::list peer_paths(const Peer& peer) {
  nb::list reports;
  for (const PathReport& report : until_interrupted([&] { return peer.paths(); })) {
    const nb::tuple fields =
        nb::make_tuple(to_string(report.path), report.usable, to_text(report.reason), report.transport, report.slow);
    reports.append(nb::make_tuple(fields, static_cast<int>(report.reason_code)));
  }
  return reports;
}

void notify(const Peer& peer, const nb::bytes& message) {
  std::string copy(view(message));
  const WithoutGil released;
  peer.notify(std::move(copy));
}

void bind_peer(nb::module_& module) {
  nb::class_<PieceList>(module, "PieceList").def("size", &PieceList::size);

  nb::class_<Peer>(module, "Peer")
      .def("name", [](const Peer& self) { return to_text(self.name()); })
      .def("regions", peer_regions, ReleaseGil())
      .def("prepare", prepare<Peer>, nb::arg(), nb::arg().none())
      .def("kv_cache",
           [](const Peer& self, const nb::bytes& bytes) {
             return without_gil([&self, text = view(bytes)] { return self.kv_cache(text); });
           })
      .def("borrow",
           [](const Peer& self, const nb::bytes& bytes) {
             return without_gil([&self, text = view(bytes)] { return self.borrow(text); });
           })
      .def("notify", notify)
      .def("paths", peer_paths);
}

void construct_agent(Agent* storage, std::string name, const std::map<std::string, std::string>& settings) {
  const Config config = config_with(settings);
  const WithoutGil released;
  new (storage) Agent(std::move(name), config);
}

RegionTuple register_memory(Agent& agent, uintptr_t address, size_t length, std::optional<bool> vram, bool read_only) {
  return to_tuple(agent.register_memory(reinterpret_cast<void*>(address), length, {memory_type(vram), read_only}));
}

void deregister(Agent& agent, const RegionTuple& region, double timeout) {
  until_interrupted([&] { agent.deregister(from_tuple(region), Seconds(timeout)); });
}

using RegionTuples = std::optional<std::vector<RegionTuple>>;

std::vector<Region> from_tuples(const std::vector<RegionTuple>& tuples) {
  std::vector<Region> regions(tuples.size());
  std::transform(tuples.begin(), tuples.end(), regions.begin(), from_tuple);
  return regions;
}

nb::bytes metadata(const Agent& agent, const RegionTuples& tuples) {
  return to_bytes(without_gil([&] { return tuples ? agent.metadata(from_tuples(*tuples)) : agent.metadata(); }));
}

void publish(Agent& agent, const RegionTuples& tuples, const std::string& listener, const std::string& label,
             double timeout) {
  const DiscoveryOptions where{listener, label, Seconds(timeout)};
  until_interrupted([&] { tuples ? agent.publish(from_tuples(*tuples), where) : agent.publish(where); });
}

void withdraw(Agent& agent, const std::string& listener, double timeout) {
  until_interrupted([&] { agent.withdraw({.listener = listener, .timeout = Seconds(timeout)}); });
}

Peer fetch_peer(Agent& agent, const std::string& name, const std::string& listener, const std::string& label,
                double timeout) {
  return until_interrupted([&] { return agent.fetch_peer(name, {listener, label, Seconds(timeout)}); });
}

Lease lend(Agent& agent, nb::handle blocks, double seconds, unsigned borrowers) {
  const IndexBuffer buffer(blocks);
  const WithoutGil released;
  return agent.lend(buffer.indices(), Seconds(seconds), borrowers);
}

KvCache kv_cache(const Agent& agent, const KvLayout& layout, const RunTable& planes) {
  const WithoutGil released;
  return agent.kv_cache(layout, read_runs(planes, false));
}

Peer add_peer(Agent& agent, const nb::bytes& blob) {
  return without_gil([&agent, bytes = view(blob)] { return agent.add_peer(bytes); });
}

Transfer make_transfer(Agent& agent, bool write, const PieceList& local, const PieceList& remote,
                       nb::handle local_indices, nb::handle remote_indices, const std::optional<Loan>& loan) {
  const IndexBuffer local_buffer(local_indices);
  const IndexBuffer remote_buffer(remote_indices);
  const WithoutGil released;
  return agent.make_transfer(write ? Direction::Write : Direction::Read, local, remote, local_buffer.indices(),
                             remote_buffer.indices(), loan);
}

// `record` is tuple or a named tuple, which is filled here because its own constructor takes a microsecond.
nb::list notifications(Agent& agent, double timeout, const nb::type_object& record) {
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  nb::list list;
  const auto take = [&] { return agent.notifications(Seconds(timeout)); };
  for (const Notification& each : timeout == 0 ? without_gil(take) : until_interrupted(take)) {
    const nb::tuple arguments = nb::make_tuple(nb::make_tuple(to_text(each.sender), to_bytes(each.message)));
    PyObject* made = new_tuple(reinterpret_cast<PyTypeObject*>(record.ptr()), arguments.ptr(), nullptr);
    if (made == nullptr) throw nb::python_error();
    list.append(nb::steal(made));
  }
  return list;
}

// Each in a `wrapper`, which is filled here because a signal handler could raise in its constructor, and lose them all.
nb::list returned_leases(Agent& agent, double timeout, const nb::type_object& wrapper, nb::handle python_agent) {
  nb::list list;
  for (Lease& lease : until_interrupted([&] { return agent.returned_leases(Seconds(timeout)); })) {
    const nb::object wrapped = wrapper.attr("__new__")(wrapper);
    wrapped.attr("_agent") = python_agent;
    wrapped.attr("_native") = nb::cast(std::move(lease));
    list.append(wrapped);
  }
  return list;
}

nb::class_<Agent> bind_agent(nb::module_& module) {
  return nb::class_<Agent>(module, "Agent")
      .def("__init__", construct_agent)
      .def("register_memory", register_memory, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), ReleaseGil())
      .def("deregister", deregister)
      .def("metadata", metadata, nb::arg().none())
      .def("add_peer", add_peer)
      .def("remove_peer", &Agent::remove_peer, ReleaseGil())
      .def("prepare", prepare<Agent>, nb::arg(), nb::arg().none())
      .def("make_transfer", make_transfer, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg().none() = nb::none())
      .def("find_peer", &Agent::find_peer)
      .def("listener_port", &Agent::listener_port)
      .def("publish", publish, nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("withdraw", withdraw)
      .def("fetch_peer", fetch_peer)
      .def("kv_cache", kv_cache)
      .def("lend", lend, nb::arg().none(), nb::arg(), nb::arg())
      .def("returned_leases", returned_leases)
      .def("notifications", notifications)
      .def("notification_descriptor", &Agent::notification_descriptor)
      .def("close", [](Agent& self, double timeout) { until_interrupted([&] { self.close(Seconds(timeout)); }); });
}

auto allocate_shared(size_t length) {
  using Memory = std::shared_ptr<std::byte>;
  auto* memory = new Memory(allocate_shared_memory(length));
  const nb::capsule owner(memory, [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(memory->get(), {length}, owner);
}

auto describe_dlpack(const nb::ndarray<>& array) {
  std::vector<int64_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  std::vector<int64_t> strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  return std::tuple(reinterpret_cast<uintptr_t>(array.data()), array.itemsize(), std::move(shape), std::move(strides));
}

}  // namespace
}  // namespace tensorferry::python

NB_MODULE(_core, module) {
  namespace python = tensorferry::python;
  namespace nb = nanobind;
  nb::set_leak_warnings(false);  // An agent that could not stop is kept on purpose.
  nb::register_exception_translator(python::raise_as_python_error);
  auto transfer = python::bind_transfer(module);
  python::bind_blocks(module);
  python::bind_peer(module);
  auto agent = python::bind_agent(module);
  python::bind_storage(module, agent, transfer);
  python::bind_diagnostics(module);
  python::bind_log(module);
  python::bind_moe(module);
  python::bind_moe_plans(module);
  python::bind_nixl(module);
  python::bind_tensor_holds(module);
  python::bind_weights(module);
  module.def("allocate_shared", python::allocate_shared);
  module.def("describe_dlpack", python::describe_dlpack, nb::arg().noconvert());
  module.attr("STOP_TIMEOUT") = tensorferry::kDefaultStopTimeout.count();
}
