// Numbers this rank's choices, and writes each token once to every rank that has one of its experts.
#include "moe/cuda/links.cuh"
#include "moe/cuda/spread.cuh"
#include "moe/protocol/dispatch.h"

namespace tensorferry::detail::moe::send_dispatch {

// One choice, as the thread that routes it knows it.
struct Pick {
  static constexpr uint32_t kNone = 0x3fff0000;
  static constexpr uint32_t kOpensExpert = 1U << 30;  // No earlier choice of the token has this expert,
  static constexpr uint32_t kOpensRank = 1U << 31;    // or this rank.

  uint32_t bits = kNone;
  uint32_t same_rank = 0;  // A bit for each k of the token.
  uint32_t twin = 0;       // The first k with this expert.

  __device__ bool exists() const { return bits != kNone; }
  __device__ uint32_t expert() const { return bits & 0xffff; }
  __device__ uint32_t rank() const { return bits >> 16 & 0x3fff; }
  __device__ bool opens_expert() const { return (bits & kOpensExpert) != 0; }
  __device__ bool opens_rank() const { return (bits & kOpensRank) != 0; }
};

struct Shared {
  // Of the tokens up to the end of the chunk.
  std::array<uint32_t, kMaxExperts> expert_rows;
  std::array<uint32_t, kMaxRanks> rank_rows;
  std::array<uint32_t, kMaxRanks> rank_tokens;

  std::array<std::byte*, kMaxRanks> messages;
  std::array<uint32_t, kChunkChoices> picks;
  std::array<uint4, kChunkChoices> choices;
  std::array<std::byte*, kChunkChoices> rows;  // In the messages; null unless the choice opens a rank.
  Spread spread;
};

__device__ __forceinline__ RawId load_choice(const Dispatch& half, Chunk chunk, uint32_t token, uint32_t end) {
  const uint32_t top_k = half.geometry.top_k;
  return token < end && chunk.k() < top_k ? load_id(half, token * top_k + chunk.k()) : RawId{};
}

// For whole warps. Adds the choice to the counts.
__device__ __forceinline__ Pick count(const Dispatch& half, Shared& shared, Chunk chunk, RawId id) {
  constexpr uint32_t kAtOnce = 8;  // Shuffles wrap round within a token, which only sets bits above its own.
  const Geometry& geometry = half.geometry;
  const int32_t expert = expert_for<Device>(half, id);
  Pick pick{expert < 0 ? Pick::kNone : geometry.rank_of(expert) << 16 | expert};
  uint32_t same_expert = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < geometry.top_k; first += kAtOnce) {
    uint32_t experts = 0;
    uint32_t ranks = 0;
#pragma unroll
    for (uint32_t k = 0; k < kAtOnce; ++k) {
      const uint32_t difference = __shfl_sync(kAllLanes, pick.bits, first + k, 1 << chunk.bits) ^ pick.bits;
      if (difference == 0) experts |= 1U << k;
      if (difference >> 16 == 0) ranks |= 1U << k;
    }
    same_expert |= experts << first;
    pick.same_rank |= ranks << first;
  }
  pick.twin = __ffs(same_expert) - 1;
  const bool is_first = pick.twin == chunk.k();
  if (expert < 0 || (!is_first && geometry.has_expert_rows())) return pick;
  atomicAdd(&shared.expert_rows[expert], 1U);
  if (!is_first) return pick;
  atomicAdd(&shared.rank_rows[pick.rank()], 1U);
  pick.bits |= Pick::kOpensExpert;
  if ((pick.same_rank & bits_below(chunk.k())) != 0) return pick;
  atomicAdd(&shared.rank_tokens[pick.rank()], 1U);
  pick.bits |= Pick::kOpensRank;
  return pick;
}

// Each block counts the tokens before its own again, which is quicker than waiting for the blocks that have them.
__device__ __forceinline__ void count_earlier(const Dispatch& half, Shared& shared, Chunk chunk, uint32_t end) {
  const uint32_t step = worker_count(half.group) >> chunk.bits;
  const uint32_t first_of_warp = (threadIdx.x - lane_index()) >> chunk.bits;
  RawId id = load_choice(half, chunk, chunk.row(), end);
#pragma unroll 1
  for (uint32_t first = 0; first + first_of_warp < end; first += step) {
    const RawId next = load_choice(half, chunk, first + step + chunk.row(), end);
    count(half, shared, chunk, id);
    id = next;
  }
}

struct Numbers {
  uint32_t position = 0;
  uint32_t slot = 0;
  uint32_t expert_row = 0;  // Among all that go to the rank.
};

// For whole warps. Goes back from the counts at the end of the chunk.
__device__ __forceinline__ Numbers number(const Shared& shared, Chunk chunk, uint32_t rows, Pick pick) {
  const uint32_t within_token = __popc(chunk.vote(pick.opens_expert()) & pick.same_rank & bits_below(pick.twin));
  if (!pick.exists()) return {};
  Numbers numbers{shared.expert_rows[pick.expert()] - 1, shared.rank_tokens[pick.rank()] - 1,
                  shared.rank_rows[pick.rank()] - 1 - within_token};
#pragma unroll 4
  for (uint32_t i = (chunk.row() + 1) << chunk.bits; i < rows << chunk.bits; ++i) {
    const Pick later{shared.picks[i]};
    const bool shares_rank = later.rank() == pick.rank();
    numbers.position -= later.opens_expert() && later.expert() == pick.expert() ? 1 : 0;
    numbers.slot -= later.opens_rank() && shares_rank ? 1 : 0;
    numbers.expert_row -= later.opens_expert() && shares_rank ? 1 : 0;
  }
  return numbers;
}

// For whole warps. Says where the rows go, and what goes with them.
__device__ __forceinline__ void route(const Dispatch& half, Shared& shared, Chunk chunk, Span tokens, Pick pick,
                                      float weight) {
  const Geometry& geometry = half.geometry;
  const uint32_t token = tokens.begin + chunk.row();
  const Numbers numbers = number(shared, chunk, tokens.end - tokens.begin, pick);
  const bool each_returns = geometry.layout == Layout::ExpertMajor;
  const uint32_t return_row = each_returns ? numbers.expert_row : numbers.slot;
  if (token < tokens.end && chunk.k() < geometry.top_k) {
    const bool returns = each_returns ? pick.exists() : pick.opens_rank();
    const uint32_t choice = token * geometry.top_k + chunk.k();
    half.routing.homes[choice] = returns ? Home::at(pick.rank(), return_row) : Home{};
    if (each_returns && half.weights != nullptr) half.routing.dispatch_weights[choice] = weight;
  }
  const auto expert = static_cast<int16_t>(pick.exists() ? pick.expert() : ~0U);
  shared.choices[threadIdx.x] =
      with_bits_of<uint4>(Choice{expert, static_cast<uint16_t>(numbers.position), token, return_row, weight});
  std::byte* message = pick.opens_rank() ? shared.messages[pick.rank()] : nullptr;
  std::byte* row = shared.rows[threadIdx.x] = message == nullptr ? nullptr : message + geometry.offset_of(numbers.slot);
  const bool travels = row != nullptr && !half.bypasses(pick.rank());
  shared.spread.add(chunk, source_in_input(half, token), travels ? target_in_message(geometry, row) : Target{});
}

// This and the headers fall to the last workers, which have the least else to do.
__device__ __forceinline__ void write_choices(const Dispatch& half, const Shared& shared, Chunk chunk, uint32_t rows) {
  const uint32_t workers = worker_count(half.group);
#pragma unroll 1
  for (uint32_t i = workers - 1 - threadIdx.x; i < rows << 2 * chunk.bits; i += workers) {
    const uint32_t opener = i >> chunk.bits;
    const uint32_t k = i & bits_below(chunk.bits);
    if (shared.rows[opener] == nullptr || k >= half.geometry.top_k) continue;
    store_vector(choices_in(half.geometry, shared.rows[opener]) + k,
                 shared.choices[(opener & ~bits_below(chunk.bits)) + k]);
  }
}

__device__ __forceinline__ void write_headers(const Dispatch& half, const Shared& shared) {
  const Geometry& geometry = half.geometry;
  const uint32_t workers = worker_count(half.group);
  const uint32_t index = workers - 1 - threadIdx.x;
#pragma unroll 1
  for (uint32_t expert = index; expert < half.group.ranks * geometry.experts_per_rank; expert += workers) {
    const uint32_t rank = geometry.rank_of(expert);
    if (shared.messages[rank] == nullptr) continue;
    expert_counts_in(shared.messages[rank])[expert - rank * geometry.experts_per_rank] =
        rank < geometry.ranks ? shared.expert_rows[expert] : 0;
  }
  if (index >= half.group.ranks) return;
  if (shared.messages[index] == nullptr) return leave_out<Device>(half, index, shared.rank_tokens[index]);
  message_header(shared.messages[index]) =
      dispatch_header(geometry, shared.rank_tokens[index], shared.rank_rows[index]);
}

__device__ __forceinline__ void work(const Dispatch& half, Shared& shared) {
  const Geometry& geometry = half.geometry;
  const Chunk chunk{geometry.top_k_bits};
  const Span share = Sharer().share_of(half.tokens);
  const uint32_t workers = worker_count(half.group);
#pragma unroll 1
  for (uint32_t expert = threadIdx.x; expert < geometry.experts(); expert += workers) shared.expert_rows[expert] = 0;
  if (threadIdx.x < kMaxRanks) shared.rank_rows[threadIdx.x] = shared.rank_tokens[threadIdx.x] = 0;
  if (const uint32_t line = threadIdx.x * kRowAlignment; share.begin < share.end) {
    if (line < half.row_of(1) - half.rows) prefetch(half.row_of(share.begin) + line);
    if (threadIdx.x == 0) prefetch(half.id_of(share.begin * geometry.top_k));
    if (threadIdx.x == 0 && half.weights != nullptr) prefetch(half.weights + share.begin * geometry.top_k);
  }
  meet_workers(half.group);
  await_previous_kernel();

  Span tokens{share.begin, lesser(share.begin + chunk.most_rows(), share.end)};
  RawId id = load_choice(half, chunk, tokens.begin + chunk.row(), tokens.end);
  count_earlier(half, shared, chunk, share.begin);
  do {
    const uint32_t rows = tokens.end - tokens.begin;
    const bool routes = threadIdx.x < round_up(rows << chunk.bits, kWarp);
    const bool is_weighted = half.weights != nullptr && chunk.row() < rows && chunk.k() < geometry.top_k;
    const float weight = is_weighted ? half.weights[(tokens.begin + chunk.row()) * geometry.top_k + chunk.k()] : 0;
    const Pick pick = routes ? count(half, shared, chunk, id) : Pick{};
    if (routes) shared.picks[threadIdx.x] = pick.bits;
    tokens.begin == share.begin ? wait_at<kTurnsTaken>(blockDim.x) : meet_workers(half.group);
    if (routes) route(half, shared, chunk, tokens, pick, weight);
    if (blockIdx.x == gridDim.x - 1 && tokens.end == share.end) write_headers(half, shared);
    meet_workers(half.group);
    tokens = {tokens.end, lesser(tokens.end + chunk.most_rows(), share.end)};
    id = load_choice(half, chunk, tokens.begin + chunk.row(), tokens.end);
    write_choices(half, shared, chunk, rows);
    if (half.quantizes()) {
      spread_rows<true>(half, shared.spread, chunk, rows, 1);
    } else {
      spread_rows<false>(half, shared.spread, chunk, rows, 1);
    }
  } while (tokens.begin < tokens.end);
  pass_by<kRowsMoved>(blockDim.x);
}

__device__ __forceinline__ void link(const Dispatch& half, Shared& shared) {
  Turn<Device> turn;
  if (const uint32_t peer = peer_of_thread(half.group); has_peer(half.group)) {
    turn = await(half.group, turn_to_send<Device>(half, peer));
    shared.messages[peer] = turn.message();
  }
  pass_by<kTurnsTaken>(blockDim.x);
  await_previous_kernel();
  conclude(half.group, turn, true, [&] { record_send(half, turn); });
}

__device__ __forceinline__ void run(const Dispatch& half) {
  __shared__ Shared shared;
  is_worker(half.group) ? work(half, shared) : link(half, shared);
}

}  // namespace tensorferry::detail::moe::send_dispatch

TENSORFERRY_KERNEL(tensorferry_send_dispatch, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::send_dispatch::run(half);
}
