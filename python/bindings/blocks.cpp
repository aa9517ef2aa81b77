// What works by block numbers: leases and KV caches.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "common.h"
#include "tensorferry/tensorferry.h"

namespace tensorferry::python {
namespace {

template <class Holder>
nb::bytes block_bytes_of(const Holder& holder) {
  return nb::bytes(holder.blocks().data(), holder.blocks().size_bytes());
}

void construct_layout(KvLayout* storage, uint32_t layers, uint32_t kv_heads, uint32_t head_size, uint32_t block_size,
                      uint8_t type, bool head_major, bool mla, uint32_t tp_rank, uint32_t tp_size) {
  new (storage) KvLayout{layers, kv_heads, head_size, block_size, KvType{type}, head_major, mla, tp_rank, tp_size};
}

auto layout_fields(const KvCache& cache) {
  const KvLayout& layout = cache.layout();
  return std::tuple(layout.layers, layout.kv_heads, layout.head_size, layout.block_size,
                    static_cast<uint8_t>(layout.type), layout.head_major, layout.mla, layout.tp_rank, layout.tp_size);
}

Transfer transfer_blocks(const KvPair& pair, bool write, nb::handle local, nb::handle remote,
                         const std::optional<Loan>& loan) {
  const IndexBuffer local_blocks(local);
  const IndexBuffer remote_blocks(remote);
  const WithoutGil released;
  return pair.make_transfer(write ? Direction::Write : Direction::Read, local_blocks.indices(), remote_blocks.indices(),
                            loan);
}

}  // namespace

void bind_blocks(nb::module_& module) {
  nb::class_<Lease>(module, "Lease")
      .def("id", &Lease::id)
      .def("blocks", block_bytes_of<Lease>)
      .def("state", [](const Lease& self) { return static_cast<int>(self.state()); })
      .def("token", [](const Lease& self) { return to_bytes(without_gil([&] { return self.token(); })); })
      .def(
          "renew", [](const Lease& self, double seconds) { self.renew(Seconds(seconds)); }, ReleaseGil())
      .def("revoke", [](const Lease& self, double timeout) {
        return until_interrupted([&] { return self.revoke(Seconds(timeout)); });
      });

  nb::class_<Loan>(module, "Loan").def("blocks", block_bytes_of<Loan>).def("give_back", &Loan::give_back, ReleaseGil());

  nb::class_<KvLayout>(module, "KvLayout")
      .def("__init__", construct_layout)
      .def("first_head", &KvLayout::first_head)
      .def("local_heads", &KvLayout::local_heads)
      .def("planes", &KvLayout::planes)
      .def("block_bytes", &KvLayout::block_bytes)
      .def("sources", &KvLayout::sources)
      .def("destinations", &KvLayout::destinations);

  nb::class_<KvCache>(module, "KvCache")
      .def("layout", layout_fields)
      .def("blocks", &KvCache::blocks)
      .def("description", [](const KvCache& self) { return to_bytes(self.description()); });

  nb::class_<KvPair>(module, "KvPair")
      .def(nb::init<const KvCache&, const KvCache&>(), ReleaseGil())
      .def("make_transfer", transfer_blocks, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none());
}

}  // namespace tensorferry::python
