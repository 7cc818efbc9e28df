#include "sharding/training/checkpoint_pieces.h"

#include <algorithm>
#include <charconv>

#include "sharding/training/checkpoint.h"
#include "sharding/training/manifest.h"

namespace shardwise {

void CheckpointPieces::read(std::string_view state, int64_t block, const std::string& tensor, int64_t first,
                            std::span<float> values) {
  while (!values.empty()) {
    const auto& [start, piece] = piece_with(state, block, tensor, first);
    const int64_t count = std::min(std::ssize(values), piece.shape.front() - (first - start));
    piece.read(first - start, values.first(count));
    values = values.subspan(count);
    first += count;
  }
}

const CheckpointPieces::Pieces::value_type& CheckpointPieces::piece_with(std::string_view state, int64_t block,
                                                                         const std::string& tensor, int64_t element) {
  const std::lock_guard lock(mutex_);
  if (const auto split = splits_.find(tensor); split != splits_.end()) {
    open(shard_file_name((split->second.offset + element * block) / split->second.per_file));
  } else {
    for (const std::string& file : std::set(unopened_)) open(file);
  }
  const Pieces& pieces = pieces_[fmt::format("{}/{}", state, tensor)];
  const auto next = pieces.upper_bound(element);
  if (next != pieces.begin() && element - std::prev(next)->first < std::prev(next)->second.shape.front())
    return *std::prev(next);
  throw DamagedCheckpoint(
      fmt::format("{}: lacks element {} of the {} of {}.", folder_.string(), element, state, tensor));
}

void CheckpointPieces::open(const std::string& file) {
  if (!unopened_.contains(file)) return;
  for (auto& [name, piece] : open_safetensors(folder_ / file)) {
    const size_t mark = name.rfind('@');
    int64_t first = -1;
    if (mark != std::string::npos) std::from_chars(name.data() + mark + 1, name.data() + name.size(), first);
    if (piece.type_name == "U8" && piece.shape == std::vector{piece.bytes}) piece.type = DType::byte;
    if (first >= 0 && piece.type && piece.shape.size() == 1)
      pieces_[name.substr(0, mark)].emplace(first, std::move(piece));
  }
  unopened_.erase(file);
}

}  // namespace shardwise
