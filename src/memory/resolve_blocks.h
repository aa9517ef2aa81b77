#pragma once

#include "memory/plan.h"

namespace tensorferry::detail {

// One side of a transfer, at a stretch whose indices may all lie in one run.
struct Stretch {
  const IndexedRun& run;
  const Indices& indices;
};

// The vectorised part of making a plan: fills `pieces` from `position` on, in whole blocks, for as long as the
// indices stay in the two runs. Returns where it stopped, which is `position` if it cannot help.
size_t resolve_blocks(Stretch local, Stretch remote, std::span<Plan::Piece> pieces, size_t position);

}  // namespace tensorferry::detail
