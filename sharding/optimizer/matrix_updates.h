// The ops of a MatrixRule: every rank sends its shards of the update directions to the matrices' owners, each owner
// transforms whole matrices, and the shards come back.
#pragma once

#include <vector>

#include "sharding/optimizer/update_writer.h"
#include "sharding/schedule/plan_builder.h"

namespace shardwise {

// `shares` is by bucket.
void write_matrix_updates(PlanBuilder& builder, UpdateWriter& writer, const std::vector<UpdateShare>& shares);

}  // namespace shardwise
