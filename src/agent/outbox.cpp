#include "agent/outbox.h"

namespace tensorferry::detail {

void Outbox::require_room(size_t bytes, const std::string& peer_name) const {
  if (bytes > kMaxNotificationBytes) {
    fail(ErrorCode::LimitExceeded, "a notification has {} bytes; the limit is {}", bytes, kMaxNotificationBytes);
  }
  if (counted_messages_ >= kMaxUnsentNotifications || counted_bytes_ + bytes > kMaxUnsentNotificationBytes) {
    fail(ErrorCode::LimitExceeded,
         "{} is not taking its notifications: {} are waiting here, and with those of running transfers they have {} "
         "bytes",
         quote(peer_name), counted_messages_.load(), counted_bytes_.load());
  }
}

void Outbox::count(size_t bytes) {
  ++counted_messages_;
  counted_bytes_ += bytes;
}

void Outbox::send_over(Requester& link) {
  for (; next_to_send_ - first_number_ < std::min(window_, messages_.size()); ++next_to_send_) {
    link.send_notice(next_to_send_, messages_[next_to_send_ - first_number_]);
  }
  undelivered_from_ = std::max(undelivered_from_, next_to_send_);
}

void Outbox::acknowledge(uint64_t next_expected) {
  while (!messages_.empty() && first_number_ < next_expected) {
    pop();
    window_ = kWindow;
  }
}

void Outbox::rewind() {
  next_to_send_ = first_number_;
  if (!messages_.empty()) window_ = 1;
}

Outbox::Dropped Outbox::drop_all() {
  if (messages_.empty()) return {};
  const size_t unconfirmed = undelivered_from_ - first_number_;
  const Dropped dropped{messages_.size() - unconfirmed, unconfirmed};
  while (!messages_.empty()) pop();
  window_ = kWindow;
  sequence_id_ = random_value<uint64_t>();  // The peer would wait for ever for the missing numbers.
  return dropped;
}

void Outbox::pop() {
  --counted_messages_;
  counted_bytes_ -= messages_.front().size();
  messages_.pop_front();
  ++first_number_;
  next_to_send_ = std::max(next_to_send_, first_number_);
  undelivered_from_ = std::max(undelivered_from_, first_number_);
}

}  // namespace tensorferry::detail
