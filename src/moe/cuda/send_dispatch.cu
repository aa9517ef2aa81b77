// Numbers this rank's choices, and writes each token once to every rank that has one of its experts.
#include "moe/cuda/spread.cuh"

namespace tensorferry::detail::moe::send_dispatch {

// One choice, as the thread that routes it knows it.
struct Pick {
  static constexpr uint32_t kNone = 0x3fff0000;
  static constexpr uint32_t kOpensExpert = 1U << 30;  // No earlier choice of the token has this expert,
  static constexpr uint32_t kOpensRank = 1U << 31;    // or this rank.

  uint32_t bits = kNone;

  __device__ bool exists() const { return bits != kNone; }
  __device__ uint32_t expert() const { return bits & 0xffff; }
  __device__ uint32_t rank() const { return bits >> 16 & 0x3fff; }
  __device__ uint32_t place() const { return bits & ~(kOpensExpert | kOpensRank); }
  __device__ bool opens_expert() const { return (bits & kOpensExpert) != 0; }
  __device__ bool opens_rank() const { return (bits & kOpensRank) != 0; }
};

struct Shared {
  // Of the tokens so far.
  std::array<uint32_t, kMaxExperts> expert_rows;
  std::array<uint32_t, kMaxRanks> rank_rows;
  std::array<uint32_t, kMaxRanks> rank_tokens;

  std::array<std::byte*, kMaxRanks> messages;
  std::array<uint32_t, kChunkChoices> picks;
  Spread spread;
};

__device__ __forceinline__ int32_t load_choice(const Dispatch& half, Chunk chunk, uint32_t token, uint32_t end) {
  const uint32_t top_k = half.geometry.top_k;
  return token < end && chunk.k() < top_k ? read_expert<Device>(half, token * top_k + chunk.k()) : -1;
}

// For whole warps.
__device__ __forceinline__ Pick make_pick(const Geometry& geometry, Chunk chunk, int32_t expert) {
  const Pick own{expert < 0 ? Pick::kNone : geometry.rank_of(expert) << 16 | expert};
  uint32_t opens = own.exists() ? Pick::kOpensExpert | Pick::kOpensRank : 0;
  for (uint32_t distance = 1; distance < geometry.top_k; ++distance) {
    const uint32_t difference = __shfl_up_sync(kAllLanes, own.bits, distance) ^ own.bits;
    if (distance <= chunk.k() && difference >> 16 == 0) opens &= difference == 0 ? 0 : Pick::kOpensExpert;
  }
  return {own.bits | opens};
}

__device__ __forceinline__ void count(Shared& shared, Pick pick) {
  if (pick.opens_expert()) atomicAdd(&shared.expert_rows[pick.expert()], 1U);
  if (pick.opens_expert()) atomicAdd(&shared.rank_rows[pick.rank()], 1U);
  if (pick.opens_rank()) atomicAdd(&shared.rank_tokens[pick.rank()], 1U);
}

// Each block counts the tokens before its own again, which is quicker than waiting for the blocks that have them.
__device__ __forceinline__ void count_earlier(const Dispatch& half, Shared& shared, Chunk chunk, uint32_t end,
                                              int32_t expert) {
  const uint32_t step = blockDim.x >> chunk.bits;
  const uint32_t first_of_warp = (threadIdx.x - lane_index()) >> chunk.bits;
  for (uint32_t first = 0; first + first_of_warp < end; first += step) {
    const int32_t next = load_choice(half, chunk, first + step + chunk.row(), end);
    count(shared, make_pick(half.geometry, chunk, expert));
    expert = next;
  }
}

struct Numbers {
  uint32_t position = 0;
  uint32_t slot = 0;
  uint32_t expert_row = 0;  // Among all that go to the rank.
};

__device__ __forceinline__ Numbers number(const Shared& shared, Chunk chunk, Pick pick) {
  if (!pick.exists()) return {};
  Numbers numbers{shared.expert_rows[pick.expert()], shared.rank_tokens[pick.rank()], shared.rank_rows[pick.rank()]};
  const uint32_t first_of_token = chunk.row() << chunk.bits;
#pragma unroll 4
  for (uint32_t i = 0; i < first_of_token; ++i) {
    const Pick other{shared.picks[i]};
    const bool shares_rank = other.rank() == pick.rank();
    numbers.position += other.opens_expert() && other.place() == pick.place() ? 1 : 0;
    numbers.slot += other.opens_rank() && shares_rank ? 1 : 0;
    numbers.expert_row += other.opens_expert() && shares_rank ? 1 : 0;
  }
  for (uint32_t i = first_of_token; Pick{shared.picks[i]}.place() != pick.place(); ++i) {
    const Pick other{shared.picks[i]};
    numbers.expert_row += other.opens_expert() && other.rank() == pick.rank() ? 1 : 0;
  }
  return numbers;
}

// For whole warps. Writes the choices into the messages, and says where the rows go.
__device__ __forceinline__ void route(const Dispatch& half, Shared& shared, Chunk chunk, Span tokens, Pick pick,
                                      float weight) {
  const Geometry& geometry = half.geometry;
  const uint32_t token = tokens.begin + chunk.row();
  const bool is_choice = token < tokens.end && chunk.k() < geometry.top_k;
  const Numbers numbers = number(shared, chunk, pick);
  const bool each_returns = geometry.layout == Layout::ExpertMajor;
  const uint32_t return_row = each_returns ? numbers.expert_row : numbers.slot;
  if (is_choice) {
    const bool returns = each_returns ? pick.exists() : pick.opens_rank();
    half.routing.homes[token * geometry.top_k + chunk.k()] = returns ? Home::at(pick.rank(), return_row) : Home{};
  }

  std::byte* message = pick.opens_rank() ? shared.messages[pick.rank()] : nullptr;
  std::byte* row = message == nullptr ? nullptr : message + geometry.offset_of(numbers.slot);
  shared.spread.targets[threadIdx.x] =
      row == nullptr || half.bypasses(pick.rank()) ? Target{} : target_in_message(geometry, row);

  const Choice mine{static_cast<int16_t>(pick.expert() - pick.rank() * geometry.experts_per_rank),
                    static_cast<uint16_t>(numbers.position), token, return_row, weight};
  bool travels = false;
  for (uint32_t k = 0; k < geometry.top_k; ++k) {
    const uint32_t lane = lane_index() - chunk.k() + k;
    auto* to = reinterpret_cast<std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), lane));
    const uint32_t rank = __shfl_sync(kAllLanes, pick.rank(), lane);
    if (to == nullptr || !is_choice) continue;
    choices_in(geometry, to)[chunk.k()] = rank == pick.rank() ? mine : Choice{-1, 0, token, 0, 0};
    travels |= !half.bypasses(rank);
  }
  if (is_choice && chunk.k() == 0) {
    shared.spread.sources[chunk.row()] = travels ? source_in_input(half, token) : Source{};
  }
}

__device__ __forceinline__ void write_headers(const Dispatch& half, const Shared& shared) {
  const Geometry& geometry = half.geometry;
  for (uint32_t expert = threadIdx.x; expert < half.group.ranks * geometry.experts_per_rank; expert += blockDim.x) {
    const uint32_t rank = expert / geometry.experts_per_rank;
    if (shared.messages[rank] == nullptr) continue;
    expert_counts_in(shared.messages[rank])[expert - rank * geometry.experts_per_rank] =
        rank < geometry.ranks ? shared.expert_rows[expert] : 0;
  }
  const uint32_t rank = threadIdx.x;
  if (rank < half.group.ranks && shared.messages[rank] != nullptr) {
    message_header(shared.messages[rank]) = dispatch_header(geometry, shared.rank_tokens[rank], shared.rank_rows[rank]);
  }
}

__device__ __forceinline__ void run(const Dispatch& half) {
  __shared__ Shared shared;
  const Geometry& geometry = half.geometry;
  const Chunk chunk{geometry.top_k_bits};
  const Span share = share_of_block(half.tokens);
  for (uint32_t expert = threadIdx.x; expert < geometry.experts(); expert += blockDim.x) shared.expert_rows[expert] = 0;
  if (threadIdx.x < kMaxRanks) shared.rank_rows[threadIdx.x] = shared.rank_tokens[threadIdx.x] = 0;
  __syncthreads();
  await_previous_kernel();

  // These loads are under way while the credits are checked.
  if (const uint32_t line = threadIdx.x * kRowAlignment; share.begin < share.end) {
    if (line < half.row_of(1) - half.rows) prefetch(half.row_of(share.begin) + line);
  }
  Span tokens{share.begin, lesser(share.begin + chunk.most_rows(), share.end)};
  int32_t expert = load_choice(half, chunk, tokens.begin + chunk.row(), tokens.end);
  const int32_t earlier_expert = load_choice(half, chunk, chunk.row(), share.begin);
  if (threadIdx.x < half.group.ranks) {
    shared.messages[threadIdx.x] = await(half.group, turn_to_send<Device>(half, threadIdx.x));
  }
  count_earlier(half, shared, chunk, share.begin, earlier_expert);

  while (tokens.begin < tokens.end) {
    const uint32_t rows = tokens.end - tokens.begin;
    const bool routes = threadIdx.x < round_up(rows << chunk.bits, kWarp);
    const bool is_weighted = expert >= 0 && half.weights != nullptr;
    const float weight = is_weighted ? half.weights[(tokens.begin + chunk.row()) * geometry.top_k + chunk.k()] : 0;
    const Pick pick = routes ? make_pick(geometry, chunk, expert) : Pick{};
    if (routes) shared.picks[threadIdx.x] = pick.bits;
    __syncthreads();
    admit_next_kernel();
    if (routes) route(half, shared, chunk, tokens, pick, weight);
    __syncthreads();
    count(shared, pick);
    tokens = {tokens.end, lesser(tokens.end + chunk.most_rows(), share.end)};
    expert = load_choice(half, chunk, tokens.begin + chunk.row(), tokens.end);
    if (half.quantizes()) {
      spread_rows<true>(geometry, shared.spread, chunk, rows, geometry.top_k, 1);
    } else {
      spread_rows<false>(geometry, shared.spread, chunk, rows, geometry.top_k, 1);
    }
  }

  if (blockIdx.x == gridDim.x - 1) {
    __syncthreads();
    write_headers(half, shared);
  }
  if (finishes_half(half.group)) finish_sending<Device>(half, threadIdx.x);
}

}  // namespace tensorferry::detail::moe::send_dispatch

TENSORFERRY_KERNEL(tensorferry_send_dispatch, tensorferry::detail::moe::Dispatch) {
  tensorferry::detail::moe::send_dispatch::run(half);
}
