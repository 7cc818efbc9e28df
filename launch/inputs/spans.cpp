#include "launch/inputs/spans.h"

#include <algorithm>
#include <sstream>

#include "runtime/io/json.h"

namespace shardwise {

void Spans::add(int64_t row, const Tensor& logits) {
  const int64_t tokens = logits.rows;
  std::vector<int32_t> inputs(4 * tokens);
  const auto input = [&](int64_t place, int64_t columns) {
    return Tensor::dense(&inputs[place * tokens], DType::int32, tokens, columns);
  };
  rows_.read(row, {{{"input_ids", input(0, 1)}, {"token_type_ids", input(1, 1)}, {"answer", input(2, 2)}}});

  // The passage is the second segment, less the separator that closes it. Without a second one, it is the whole row.
  const std::span types(&inputs[tokens], tokens);
  const int64_t second = std::ranges::find(types, 1) - types.begin();
  const int64_t first = second + 1 < tokens ? second : 0;
  const int64_t end = second + 1 < tokens ? tokens - 1 : tokens;
  const auto score = [&](int64_t start, int64_t last) {
    return logits.row<float>(start)[0] + logits.row<float>(last)[1];
  };
  std::pair best{first, first};
  for (int64_t start = first; start < end; ++start) {
    for (int64_t last = start; last < std::min(end, start + longest_); ++last) {
      if (score(start, last) > score(best.first, best.second)) best = {start, last};
    }
  }
  const nlohmann::ordered_json line{{"row", row},
                                    {"start", best.first},
                                    {"end", best.second},
                                    {"score", score(best.first, best.second)},
                                    {"null_score", score(0, 0)}};
  lines_ += json_text(line) + "\n";
}

void Spans::write(const Path& path, Communicator& communicator) const {
  const std::vector<std::string> by_rank = communicator.all_gather_text(lines_);
  fail_together(communicator, [&] {
    if (communicator.rank() != 0) return;
    std::vector<std::string> by_row(rows_.count());
    for (const std::string& text : by_rank) {
      std::istringstream lines(text);
      for (std::string line; std::getline(lines, line);)
        by_row.at(parse_own_json(line)["row"].get<size_t>()) = line + "\n";
    }
    std::string all;
    for (const std::string& line : by_row) all += line;
    write_file(path, all);
  });
}

}  // namespace shardwise
