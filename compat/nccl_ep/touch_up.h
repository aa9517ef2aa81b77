// The argument of the kernel that turns what an Exchange delivers into what NCCL-EP's callers expect.
#pragma once

#include <cstdint>

namespace tensorferry::nccl_ep {

// An array of int32 or int64.
struct Integers {
  void* data = nullptr;
  bool is_wide = false;
};

// An array whose rows are whole 32-bit words.
struct Words {
  uint32_t* data = nullptr;
  uint32_t per_row = 0;
};

// Whatever is null is left out.
struct TouchUp {
  // `ids` gets the local ids with `first_expert` added, and then -1s. The two may be one array if it is not wide.
  const int32_t* local_ids = nullptr;
  uint64_t local_id_count = 0;
  Integers ids = {};
  uint64_t id_count = 0;
  int32_t first_expert = 0;
  float* weights = nullptr;  // Gets zeros where `ids` gets those -1s.

  // An Exchange's mask has 0 for an active rank, and NCCL-EP's has 1.
  int32_t* mask = nullptr;
  uint32_t ranks = 0;

  // What the Exchange counted, which all that follows needs. With `rank_counts`, the total is their sum.
  const int32_t* expert_counts = nullptr;
  const int32_t* rank_counts = nullptr;
  uint32_t experts = 0;
  uint32_t alignment = 1;

  Integers padded_counts = {}, offsets = {}, total = {};

  // Their rows between one expert's last and the next expert's first become zeros.
  Words padded_rows = {}, padded_scales = {}, padded_weights = {};

  // Scales of [experts, per_row, rows_per_expert] are copied to [experts, rows_per_expert, per_row].
  const uint32_t* scale_columns = nullptr;
  Words scale_rows = {};
  uint32_t rows_per_expert = 0;
};

}  // namespace tensorferry::nccl_ep
