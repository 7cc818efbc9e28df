// Lists the tokens that the head reads, so that the last block can skip the others.
#pragma once

#include "runtime/model.h"

namespace shardwise {

// For a head that reads at most `picked` rows. The list is absent where skipping would not repay its copies, but takes
// its memory all the same, so that fewer rows never need more.
ReadRows carve_read_rows(Carver& memory, const MicroBatchSize& size, int64_t picked);

// On the host, once the prefix tree is filled. `offsets` are those of Head::Picks.
void fill_read_rows(const MicroBatch& batch, const Tensor& offsets);

}  // namespace shardwise
