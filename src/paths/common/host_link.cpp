#include "paths/common/host_link.h"

#include "net/ring_stream.h"
#include "net/socket.h"

namespace tensorferry::detail {
namespace {

// The welcome's descriptors. The last is left out where process handles do not exist.
enum WelcomeFile : uint8_t { Rings, Generations, Pins, Process };

struct ProbeWord {
  uint64_t value = random_value<uint64_t>();
};

std::shared_ptr<const ProcessHandle> take_process(Message& message, size_t index) {
  if (message.files_dropped) fail(ErrorCode::System, "cannot receive the peer's descriptors: too many open files");
  return std::make_shared<ProcessHandle>(index < message.files.size() ? std::move(message.files[index]) : UniqueFd());
}

void serve_exports(const Services& services, const std::shared_ptr<Responder>& responder, RingStream& stream) {
  stream.on_message = [&services, &stream, weak = std::weak_ptr(responder),
                       serving = std::make_shared<bool>()](const Message& message) {
    if (std::exchange(*serving, true)) fail(ErrorCode::Refused, "the peer asked for two exports at once");
    services.chores.post([&services, &stream, weak, serving, request = WireReader(message.bytes).get<ExportRequest>()] {
      auto reply = std::make_shared<Message>(answer_export_request(services, request));
      services.loop.post([&stream, weak, serving, reply = std::move(reply)] {
        *serving = false;
        const auto link = weak.lock();
        if (link && link->is_open()) stream.send_message(reply->bytes, reply->file_numbers());
      });
    });
  };
}

}  // namespace

Message HostLink::greeting(const Greeting& greeting) {
  Message message{greeting.encode(), {}};
  message.files.push_back(open_own_program());
  if (UniqueFd process = open_own_process()) message.files.push_back(std::move(process));
  return message;
}

HostLink::HostLink(const Services& link_services, const std::shared_ptr<Requester>& link_requester,
                   MessageSocket socket, Message welcome, std::function<void(const Error&)> on_lost,
                   Task on_mappings_changed)
    : services(link_services), requester(link_requester), pid(peer_pid(socket.fd())) {
  const auto process = take_process(welcome, Process);
  if (welcome.files.size() < Process) fail(ErrorCode::Refused, "the peer's welcome lacks its shared memory");
  WireReader reader(welcome.bytes);
  probe_address = reader.get<uint64_t>();
  probe_value = reader.get<uint64_t>();
  access = std::make_shared<PeerAccess>(GenerationTable(welcome.files[Generations]), PinTable(welcome.files[Pins]));

  auto stream =
      std::make_unique<RingStream>(services.loop, RingStream::Side::Dialer, std::move(socket),
                                   SharedMemory::open(welcome.files[Rings], RingStream::shared_size()), process);
  mappings = std::make_shared<MappingCache>(
      services, access,
      [ring = stream.get()](const ExportRequest& request) { ring->send_message(WireWriter().put(request).bytes()); },
      std::move(on_mappings_changed));
  stream->on_message = [cache = mappings](Message reply) { cache->on_reply(std::move(reply)); };
  requester->open(std::move(stream), std::move(on_lost));
}

HostLink::~HostLink() {
  access->lost = true;
  mappings->close();
}

bool Guest::has_ended() {
  // Its threads have gone when the pipe hangs up, but the driver may not have stopped its last kernels yet.
  constexpr auto kLastKernels = 250ms;
  if (process->has_exited()) return true;
  if (!has_hung_up(program)) return false;
  TimePoint unset{};
  hung_up_at_.compare_exchange_strong(unset, Clock::now());
  return Clock::now() - hung_up_at_.load() > kLastKernels;
}

std::shared_ptr<Guest> accept_host_link(const Services& services, const std::shared_ptr<Responder>& responder,
                                        MessageSocket& socket, Message greeting,
                                        std::function<void(const Error&)> on_lost) {
  auto guest = std::make_shared<Guest>();
  guest->name = Greeting::decode(greeting.bytes).name;
  guest->process = take_process(greeting, 1);
  if (greeting.files.empty()) fail(ErrorCode::Refused, "the peer's greeting lacks its descriptors");
  guest->program = std::move(greeting.files.front());

  const uint64_t& probe_word = per_process<ProbeWord>().value;
  const auto rings = SharedMemory::create(RingStream::shared_size());
  std::vector files{rings->fd(), services.registry.generations().memory().fd(), guest->pins.memory().fd()};
  const UniqueFd process = open_own_process();
  if (process) files.push_back(process.get());
  Acceptor::send_welcome(socket, WireWriter().put(reinterpret_cast<uint64_t>(&probe_word)).put(probe_word).bytes(),
                         files);
  rings->close_file();
  guest->pins.memory().close_file();

  auto stream =
      std::make_unique<RingStream>(services.loop, RingStream::Side::Acceptor, std::move(socket), rings, guest->process);
  serve_exports(services, responder, *stream);
  responder->open(std::move(stream), [guest, on_lost = std::move(on_lost)](const Error& reason) {
    guest->pins.close();
    guest->link_closed = true;
    on_lost(reason);
  });
  return guest;
}

}  // namespace tensorferry::detail
