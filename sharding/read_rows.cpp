#include "sharding/read_rows.h"

#include <algorithm>

#include "runtime/sample_reader.h"

namespace shardwise {

ReadRows carve_read_rows(Carver& memory, const MicroBatchSize& size, int64_t picked) {
  if (picked == 0) return {};
  const int64_t rows = size.distinct > 0 ? size.distinct : size.tokens;
  const auto numbers = [&](int64_t count) { return memory.take(DType::int32, count, 1); };
  const Tensor entries = numbers(picked);
  const ReadRows read{entries, {numbers(picked + 1), entries}, {numbers(rows + 1)}, numbers(size.rows)};
  return 8 * picked <= 7 * rows ? read : ReadRows{};
}

void fill_read_rows(const MicroBatch& batch, const Tensor& offsets) {
  const ReadRows& read = batch.read;
  const std::span<const int32_t> picked = numbers_in(offsets);
  const auto is_read = [&](int32_t row) { return picked[row + 1] > picked[row]; };
  const auto rows = static_cast<int32_t>(offsets.rows - 1);
  std::ranges::fill(numbers_in(read.rows), rows - 1);
  int32_t listed = 0;
  for (int32_t row = 0; row < rows; ++row) {
    *read.to_rows.offsets.row<int32_t>(row) = listed;
    if (is_read(row)) *read.rows.row<int32_t>(listed++) = row;
  }
  *read.to_rows.offsets.row<int32_t>(rows) = listed;
  for (int32_t entry = 0; entry <= read.rows.rows; ++entry)
    *read.to_entries.offsets.row<int32_t>(entry) = std::min(entry, listed);

  // A distinct token takes its result from its first copy, and no later copy is read.
  const PrefixTree& tree = batch.prefixes;
  for (int64_t row = 0; row < read.unread.rows; ++row) {
    const int32_t first = batch.row_offsets[row];
    int32_t token = first + (tree ? *tree.repeats.row<int32_t>(row) : 0);
    while (token < batch.row_offsets[row + 1] && !is_read(tree ? *tree.nodes.row<int32_t>(token) : token)) ++token;
    *read.unread.row<int32_t>(row) = token - first;
  }
}

}  // namespace shardwise
