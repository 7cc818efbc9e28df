// The lists of data sets that recipes have: TRL's `datasets`, and the alignment handbook's `dataset_mixture` and
// `dataset_mixer`.
#pragma once

#include "launch/config/sources.h"

namespace shardwise {

// The source's values, with data.train and data.eval in place of those keys.
Json with_our_data_keys(const Source& source);

}  // namespace shardwise
