#include "launch/inputs/predictions.h"

#include <algorithm>
#include <sstream>

#include "runtime/sample_reader.h"

namespace shardwise {
namespace {

OrderedJson best_span(const Samples& rows, int64_t longest, int64_t row, const Tensor& logits) {
  const int64_t tokens = logits.rows;
  std::vector<int32_t> inputs(4 * tokens);
  const auto input = [&](int64_t place, int64_t columns) {
    return Tensor::dense(&inputs[place * tokens], DType::int32, tokens, columns);
  };
  rows.read(row, {{{"input_ids", input(0, 1)}, {"token_type_ids", input(1, 1)}, {"answer", input(2, 2)}}});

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
    for (int64_t last = start; last < std::min(end, start + longest); ++last) {
      if (score(start, last) > score(best.first, best.second)) best = {start, last};
    }
  }
  return {{"start", best.first},
          {"end", best.second},
          {"score", score(best.first, best.second)},
          {"null_score", score(0, 0)}};
}

}  // namespace

DescribePrediction describe_spans(const Samples& rows, int64_t longest) {
  return std::bind_front(best_span, std::cref(rows), longest);
}

DescribePrediction describe_classes(const std::vector<std::string>& labels) {
  return [labels](int64_t /*sample*/, const Tensor& predictions) -> OrderedJson {
    const std::vector<float> logits(predictions.row<float>(), predictions.row<float>(1));
    if (logits.size() == 1) return {{"score", logits.front()}};
    const auto best = std::ranges::max_element(logits) - logits.begin();
    return {{"label", best}, {"name", labels[best]}, {"logits", logits}};
  };
}

DescribePrediction describe_pairs(const Samples& rows, const Model& model, std::optional<double> beta) {
  return [&rows, &model, beta](int64_t sample, const Tensor& predictions) -> OrderedJson {
    const int64_t second = rows.shape(sample).row_lengths.front();
    const float chosen = *predictions.row<float>();
    const float rejected = *predictions.row<float>(second);
    if (!beta) return {{"chosen", chosen}, {"rejected", rejected}};
    SampleReader reader(model.inputs);
    const Tensor reference = reader.read(rows, sample, predictions.rows)["label"];
    return {{"chosen", *beta * (*reference.row<float>() - chosen)},
            {"rejected", *beta * (*reference.row<float>(second) - rejected)},
            {"chosen_logps", -chosen},
            {"rejected_logps", -rejected}};
  };
}

void PredictionLines::add(int64_t sample, const Tensor& predictions) {
  OrderedJson line{{"row", sample}};
  line.update(describe_(sample, predictions));
  lines_ += json_text(line) + "\n";
}

void PredictionLines::write(const Path& path, Communicator& communicator) const {
  const std::vector<std::string> by_rank = communicator.all_gather_text(lines_);
  fail_together(communicator, [&] {
    if (communicator.rank() != 0) return;
    std::vector<std::string> by_row(samples_);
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
