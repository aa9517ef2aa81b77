#include "paths/common/export_messages.h"

#include <fcntl.h>

#include "base/wire.h"

namespace tensorferry::detail {
namespace {

static_assert(kMaxExportedChunks <= MessageSocket::kMaxFiles);

ExportedMemory export_region(const RegionRecord& region, uint64_t from) {
  if (region.place.is_vram() && region.gpu != nullptr) {
    return region.gpu->export_memory(region.address, region.length, from);
  }
  if (!region.shared_memory) fail(ErrorCode::InvalidArgument, "the {} cannot be mapped", region.to_string());
  const SharedMemory& memory = *region.shared_memory;
  ExportedMemory step;
  step.begin = memory.address();
  step.next = step.end = memory.address() + memory.size();
  UniqueFd file(check_system(fcntl(memory.fd(), F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
  step.chunks.push_back({memory.address(), memory.size(), std::move(file)});
  return step;
}

}  // namespace

Message answer_export_request(const Registry& registry, const ExportRequest& request) {
  ExportedMemory step;
  const Outcome failure = attempt([&] {
    const RegionRef region = registry.require(request.generation);
    RegionUses uses;
    uses.add(region);
    step = export_region(*region, request.from);
  });
  Message reply;
  WireWriter writer;
  writer.put_outcome(failure).put(step.kind).put(step.begin).put(step.end).put(step.next).put(step.ipc_handle);
  for (ExportedMemory::Chunk& chunk : step.chunks) {
    writer.put(chunk.address).put(chunk.length);
    reply.files.push_back(std::move(chunk.file));
  }
  reply.bytes = writer.take();
  return reply;
}

ExportedMemory decode_export_reply(Message reply) {
  WireReader reader(reply.bytes);
  if (const Outcome failure = reader.get_outcome()) fail(failure->code(), "the peer reports: {}", failure->what());
  if (reply.files_dropped) fail(ErrorCode::System, "cannot receive the peer's memory: too many open files");
  ExportedMemory step;
  step.kind = reader.get<ExportedMemory::Kind>();
  step.begin = reader.get<uint64_t>();
  step.end = reader.get<uint64_t>();
  step.next = reader.get<uint64_t>();
  step.ipc_handle = reader.get<decltype(step.ipc_handle)>();
  for (UniqueFd& file : reply.files)
    step.chunks.push_back({reader.get<uint64_t>(), reader.get<uint64_t>(), std::move(file)});
  return step;
}

}  // namespace tensorferry::detail
