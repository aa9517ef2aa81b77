#include "moe/expert_placement.h"

#include <algorithm>
#include <cstring>

#include "base/limits.h"

namespace tensorferry::detail::moe {

void ExpertPlacement::check_sizes(const PlacementTable& table) const {
  using tensorferry::moe::kMaxLayers;
  if (table.layers == 0 || table.experts == 0) {
    fail(ErrorCode::InvalidArgument, "the placement has {} layers of {} experts; it needs at least one of each",
         table.layers, table.experts);
  }
  if (table.layers > kMaxLayers) {
    fail(ErrorCode::LimitExceeded, "the placement has {} layers; the limit is {}", table.layers, kMaxLayers);
  }
  if (table.expert_in_slot.size() != uint64_t{table.layers} * slot_count()) {
    fail(ErrorCode::InvalidArgument, "the placement has {} slots, but needs {} layers x {} ranks x {} slots",
         table.expert_in_slot.size(), table.layers, group_.ranks, slots_per_rank_);
  }
  if (table_ != nullptr && (table.layers != layers_ || table.experts != experts_)) {
    fail(ErrorCode::InvalidArgument, "the placement has {} layers of {} experts, but the first had {} of {}",
         table.layers, table.experts, layers_, experts_);
  }
}

void ExpertPlacement::append_layer(const PlacementTable& table, uint32_t layer, std::vector<uint32_t>& words) const {
  const auto held = table.expert_in_slot.subspan(size_t{layer} * slot_count(), slot_count());
  std::vector<std::pair<int64_t, uint32_t>> replicas;
  for (uint32_t slot = 0; slot < held.size(); ++slot) {
    if (held[slot] < -1 || held[slot] >= table.experts) {
      fail(ErrorCode::InvalidArgument, "slot {} of layer {} holds expert {}, but the experts are 0 to {}", slot, layer,
           held[slot], table.experts - 1);
    }
    if (held[slot] != -1) replicas.emplace_back(held[slot], slot);
  }
  std::sort(replicas.begin(), replicas.end());
  for (uint32_t expert = 0, next = 0; expert < table.experts; ++expert) {
    const uint32_t first = next;
    while (next < replicas.size() && replicas[next].first == expert) ++next;
    if (next == first) fail(ErrorCode::InvalidArgument, "expert {} of layer {} has no replica", expert, layer);
    words.push_back(table_word(first, next - first));
  }
  for (const auto& [expert, slot] : replicas) words.push_back(table_word(slot / slots_per_rank_, slot));
  words.resize(words.size() + held.size() - replicas.size());
}

void ExpertPlacement::allocate(const PlacementTable& table, size_t words, Stream stream) {
  if (backend_.is_capturing(stream)) {
    fail(ErrorCode::InvalidArgument, "the first placement cannot be captured into a graph");
  }
  // The reporter must not blame the placement for what earlier dispatches leave out. A command for no rank puts the
  // stream behind the calls on other streams.
  backend_.run(Command{.group = group_}, stream);
  backend_.drain(stream);

  const std::vector<uint64_t> no_load(size_t{table.layers} * table.experts);
  const size_t load_bytes = no_load.size() * sizeof(uint64_t);
  const size_t report_bytes = sizeof(uint64_t) + no_load.size() * sizeof(uint32_t);
  auto memory = backend_.allocate(round_up<uint64_t>(load_bytes + words * sizeof(uint32_t), kChunkGranularity));
  auto report = backend_.allocate_on_host(report_bytes);
  backend_.copy(memory->data(), no_load.data(), load_bytes);
  std::memset(report->data(), 0, report_bytes);

  auto* any = reinterpret_cast<uint64_t*>(backend_.keep(std::move(report)));
  load_ = reinterpret_cast<uint64_t*>(backend_.keep(std::move(memory)));
  table_ = reinterpret_cast<uint32_t*>(load_ + no_load.size());
  unserved_ = {any, reinterpret_cast<uint32_t*>(any + 1)};
  layers_ = table.layers;
  experts_ = table.experts;
  reporter_.watch_placement(unserved_, layers_, experts_);
}

void ExpertPlacement::set(const PlacementTable& table, Stream stream) {
  check_sizes(table);
  std::vector<uint32_t> words;
  for (uint32_t layer = 0; layer < table.layers; ++layer) append_layer(table, layer, words);
  if (table_ == nullptr) allocate(table, words.size(), stream);
  for (size_t first = 0; first < words.size(); first += TableWrite::kMostWords) {
    TableWrite write{table_ + first,
                     static_cast<uint32_t>(lesser<size_t>(words.size() - first, TableWrite::kMostWords))};
    std::copy_n(&words[first], write.count, write.words.begin());
    backend_.run(write, stream);
  }
}

void ExpertPlacement::require_table() const {
  if (table_ == nullptr) fail(ErrorCode::InvalidArgument, "the exchange has no placement; call set_placement first");
}

void ExpertPlacement::find_slots(const ExpertChoices& choices, void* slots, Stream stream) {
  using tensorferry::moe::kMaxTokens;
  require_table();
  if (choices.layer >= layers_) {
    fail(ErrorCode::InvalidArgument, "there is no layer {} among the placement's {}", choices.layer, layers_);
  }
  if (choices.tokens > kMaxTokens || choices.top_k > kMaxTopK) {
    fail(ErrorCode::LimitExceeded, "there are {} tokens with {} choices; the limits are {} and {}", choices.tokens,
         choices.top_k, kMaxTokens, kMaxTopK);
  }
  const auto count = static_cast<uint32_t>(choices.tokens * choices.top_k);
  if (count == 0) return;
  const size_t id_bytes = choices.wide_ids ? sizeof(int64_t) : sizeof(int32_t);
  sequencer_.check_array(choices.ids, "expert ids", id_bytes, true);
  sequencer_.check_array(slots, "slots", id_bytes, true);
  const auto read = reinterpret_cast<uintptr_t>(choices.ids);
  const auto written = reinterpret_cast<uintptr_t>(slots);
  if (read != written && greater(read, written) - lesser(read, written) < count * id_bytes) {
    fail(ErrorCode::InvalidArgument, "the slots overlap the expert ids, but do not start where those do");
  }
  const size_t first_expert = size_t{choices.layer} * experts_;
  backend_.run(SlotLookup{.group = group_,
                          .table = table_ + size_t{choices.layer} * (experts_ + slot_count()),
                          .load = load_ + first_expert,
                          .unserved = {unserved_.any, unserved_.each + first_expert},
                          .table_words = experts_ + slot_count(),
                          .experts = experts_,
                          .top_k = choices.top_k,
                          .choices = count,
                          .wide_ids = choices.wide_ids,
                          .ids = choices.ids,
                          .slots = slots},
               stream);
}

void ExpertPlacement::read_load(int64_t* load, bool reset, Stream stream) {
  require_table();
  sequencer_.check_array(load, "counts of the load", sizeof(int64_t), true);
  backend_.run(LoadRead{load_, load, layers_ * experts_, reset}, stream);
}

}  // namespace tensorferry::detail::moe
