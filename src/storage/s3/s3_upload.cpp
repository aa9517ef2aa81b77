#include "base/crypto.h"
#include "storage/s3/s3_checksums.h"
#include "storage/s3/s3_job.h"
#include "storage/s3/s3_stream.h"

namespace tensorferry::detail {
namespace {

// For each request that a cancellation waits for.
constexpr auto kTimeToCleanUp = 3s;

struct PartBuffer {
  std::unique_ptr<std::array<char, kPartBytes>> bytes = std::make_unique_for_overwrite<std::array<char, kPartBytes>>();
};

std::function<void(const S3Reply&)> requiring(const char* element) {
  return [element](const S3Reply& reply) {
    if (reply.element(element).empty()) fail(ErrorCode::Unavailable, "the store's reply has no {}", element);
  };
}

// Checksums go in headers, so a body is read twice. A trailer would save that, but a store that does not know trailers
// keeps their framing as part of the object.
class Upload final : public S3Job {
 public:
  Upload(const Services& services, JobRef job, StorageReport& report)
      : S3Job(services, std::move(job), report), multiparts_(plan_.items.size()) {
    for (size_t item = 0; item < multiparts_.size(); ++item) {
      const uint64_t parts = (plan_.items[item].bytes + part_bytes(item) - 1) / part_bytes(item);
      if (parts > 1) (multiparts_[item] = std::make_unique<Multipart>())->parts.resize(parts);
    }
  }

 private:
  struct Checksums {
    bool crc = false;
    bool md5 = false;  // For a store that does not check the CRC. It takes far more of the CPU.
  };

  struct Part {
    std::string tag;
    std::optional<Crc> crc;  // If the store has confirmed it.
  };

  // The object appears, whole, only when this is completed.
  struct Multipart {
    std::mutex starting;
    std::string id;
    MaybeError refusal;
    Checksums checksums;
    bool has_crc_of_whole = false;
    std::vector<Part> parts;
  };

  uint64_t part_bytes(size_t item) const {
    constexpr uint64_t kMostParts = 10000;
    return std::max(kPartBytes, plan_.items[item].bytes / kMostParts + 1);
  }

  StoredPieces cut(size_t item, StoredCursor& cursor) override {
    StoredPieces pieces;
    for (uint64_t room = part_bytes(item); room > 0 && !cursor.done();)
      room -= pieces.emplace_back(cursor.take(room)).length;
    return pieces;
  }

  void move(size_t item, const StoredPieces& pieces) override {
    Multipart* multipart = multiparts_[item].get();
    if (multipart != nullptr) start_once(item, *multipart);
    const StoredPieces copy =
        checksums_for(item).crc || checksums_for(item).md5 ? copy_of_vram(pieces) : StoredPieces();
    const StoredPieces& body = copy.empty() ? pieces : copy;
    if (multipart != nullptr) {
      const uint64_t part = pieces.front().offset / part_bytes(item);
      multipart->parts[part] = put(item, body, multipart->checksums,
                                   {{"partNumber", std::to_string(part + 1)}, {"uploadId", multipart->id}});
      return;
    }
    Part stored;
    const Checksums sent =
        with_known_checksums(item, [&](Checksums checksums) { stored = put(item, body, checksums); });
    if (!sent.crc || sent.md5 || stored.crc) return;
    note_ignored_crc(item);
    put(item, body, checksums_for(item));  // Nothing has checked the first copy.
  }

  Checksums checksums_for(size_t item) const {
    const ChecksumUse& use = object(item).client->checksums;
    const bool is_refused = use.store_refuses_crc;
    return {use.on_uploads && !is_refused, use.on_uploads && (is_refused || use.store_ignores_crc)};
  }

  // Gives those with which the request went through.
  Checksums with_known_checksums(size_t item, const std::function<void(Checksums)>& request) const {
    const Checksums first = checksums_for(item);
    const MaybeError failure = error_from([&] { request(first); });
    if (!failure) return first;
    if (!first.crc || !is_about_checksum_headers(*failure)) throw Error(*failure);
    const Checksums md5_alone{.md5 = true};
    request(md5_alone);
    if (!object(item).client->checksums.store_refuses_crc.exchange(true))
      services_.log(LogLevel::Warning, "uploads to S3 are checked with MD5, which is slower: {}", failure->what());
    return md5_alone;
  }

  void note_ignored_crc(size_t item) const {
    if (!object(item).client->checksums.store_ignores_crc.exchange(true))
      services_.log(LogLevel::Warning, "uploads to S3 are checked with MD5, which is slower: the store ignores CRCs");
  }

  // So that the second reading takes no kernel from the model. Empty for DRAM, and for the parts of huge objects.
  StoredPieces copy_of_vram(const StoredPieces& pieces) const {
    const auto is_vram = [](const StoredPiece& piece) { return piece.gpu != nullptr; };
    if (total_length(pieces) > kPartBytes || std::ranges::none_of(pieces, is_vram)) return {};
    char* buffer = StoragePool::threads_own<PartBuffer>().bytes->data();
    const size_t length = PieceStream(services_.gpu_queue, *job_, pieces).give(buffer, kPartBytes);
    return {{pieces.front().offset, reinterpret_cast<uint64_t>(buffer), length}};
  }

  Part put(size_t item, const StoredPieces& pieces, Checksums checksums, S3Fields query = {}) const {
    Crc crc(CrcKind::Crc32c);
    std::optional<Md5> md5;
    if (checksums.md5) md5.emplace();
    std::optional<PieceStream> stream(std::in_place, services_.gpu_queue, *job_, pieces);
    while ((checksums.crc || md5) && !stream->done()) {
      require_running(*job_);
      const std::string_view bytes = stream->next(kMiB);
      if (checksums.crc) crc.add(bytes);
      if (md5) md5->add(bytes);
    }
    S3Fields headers;
    if (checksums.crc) headers[kUploadCrcHeader] = spell(crc);
    if (md5) headers["content-md5"] = in_base64(md5->finish());
    const S3Reply reply = call(item, {.method = "PUT",
                                      .query = std::move(query),
                                      .headers = std::move(headers),
                                      .source = [&](char* buffer, size_t room) { return stream->give(buffer, room); },
                                      .source_bytes = total_length(pieces),
                                      .rewind = [&] { stream.emplace(services_.gpu_queue, *job_, pieces); },
                                      .verify =
                                          [&](const S3Reply& answer) {
                                            if (stream->done() && !answer.header("etag").empty()) return;
                                            fail(ErrorCode::Unavailable, "the reply does not confirm the upload");
                                          }});
    const std::string_view confirmed = reply.header(kUploadCrcHeader);
    if (!checksums.crc || confirmed.empty()) return {std::string(reply.header("etag")), std::nullopt};
    if (confirmed != spell(crc))
      fail(ErrorCode::Corrupted, "the store took bytes with the checksum {}, not {}", quote(confirmed),
           quote(spell(crc)));
    return {std::string(reply.header("etag")), crc};
  }

  void start_once(size_t item, Multipart& multipart) const {
    const std::lock_guard lock(multipart.starting);
    if (multipart.id.empty() && !multipart.refusal) multipart.refusal = error_from([&] { start(item, multipart); });
    if (multipart.refusal) throw Error(*multipart.refusal);
  }

  void start(size_t item, Multipart& multipart) const {
    S3Reply reply;
    multipart.checksums = with_known_checksums(item, [&](Checksums checksums) {
      S3Call request{.method = "POST", .query = {{"uploads", ""}}, .verify = requiring("UploadId")};
      request.grace_after_stop = kTimeToCleanUp;  // The store may have begun an upload, which only its id can abort.
      // A CRC of the whole, unlike one of the parts' CRCs, lets a read with other ranges be checked.
      if (checksums.crc) request.headers = {{"x-amz-checksum-algorithm", "CRC32C"}, {kTypeHeader, "FULL_OBJECT"}};
      reply = call(item, request);
    });
    multipart.id = reply.element("UploadId");
    multipart.has_crc_of_whole = reply.header(kTypeHeader) == "FULL_OBJECT";
    if (!multipart.checksums.crc || !reply.header("x-amz-checksum-algorithm").empty()) return;
    note_ignored_crc(item);
    multipart.checksums.md5 = true;
  }

  void complete(size_t item) override {
    const Multipart* multipart = multiparts_[item].get();
    if (multipart == nullptr) return;
    std::string list;
    Crc whole(CrcKind::Crc32c);
    for (size_t number = 1; const Part& part : multipart->parts) {
      list += fmt::format("<Part><PartNumber>{}</PartNumber><ETag>{}</ETag>{}</Part>", number++, part.tag,
                          part.crc ? fmt::format("<ChecksumCRC32C>{}</ChecksumCRC32C>", spell(*part.crc)) : "");
      if (part.crc) whole.append(*part.crc);
    }
    S3Fields headers{{"content-type", "application/xml"}};
    if (multipart->has_crc_of_whole && whole.length() == plan_.items[item].bytes)
      headers.insert({{kTypeHeader, "FULL_OBJECT"}, {kUploadCrcHeader, spell(whole)}});
    call(item, {.method = "POST",
                .query = {{"uploadId", multipart->id}},
                .headers = std::move(headers),
                .body = fmt::format("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", list),
                .verify = requiring("ETag")});
  }

  // Its parts would cost money, unseen.
  void abandon(size_t item) override {
    const Multipart* multipart = multiparts_[item].get();
    if (multipart == nullptr || multipart->id.empty()) return;
    call(
        item,
        {.method = "DELETE", .query = {{"uploadId", multipart->id}}, .may_be_missing = true, .timeout = kTimeToCleanUp},
        false);
  }

  static constexpr const char* kTypeHeader = "x-amz-checksum-type";

  std::vector<std::unique_ptr<Multipart>> multiparts_;  // Null for an object of one part.
};

}  // namespace

std::shared_ptr<StorageJob> make_upload(const Services& services, JobRef job, StorageReport& report) {
  return std::make_shared<Upload>(services, std::move(job), report);
}

}  // namespace tensorferry::detail
