// A field that bears on the loss is honoured or refused, and any other is listed.
#include "data/reader.h"

namespace shardwise {
namespace {

// Two exchanges, with more fields in the first answer and in the row.
std::string two_answers(const std::string& in_turn, const std::string& in_row = "") {
  return fmt::format(R"({{"messages": [{{"role": "user", "content": "a"}}, {{"role": "assistant", "content": "b"{}}},
                                       {{"role": "user", "content": "c"}}, {{"role": "assistant", "content": "d"}}]{}}})",
                     in_turn, in_row);
}

}  // namespace

TEST_CASE_METHOD(Reader, "a mask on a row of ids takes targets away") {
  const auto sample = [&](const std::string& fields) {
    return all_of(*open("a.jsonl", R"({"input_ids": [5, 9, 20, 33], )" + fields + "}")).at(0);
  };
  for (const std::string name : {"completion_mask", "assistant_masks", "loss_mask"})
    CHECK(sample(fmt::format(R"("{}": [0, 0, 1, 1])", name)) == Sample{{5, 9, 20}, {-100, 20, 33}});
  CHECK(sample(R"("labels": [5, 9, 20, -100], "completion_mask": [false, false, true, true])").second ==
        Ids{-100, 20, -100});
  check_mentions(refusal("a.jsonl", R"({"input_ids": [5, 9], "completion_mask": [1]})"),
                 {"completion_mask has 1 values"});
  check_mentions(refusal("a.jsonl", R"({"input_ids": [5, 9], "shift_labels": [9, -100]})"),
                 {"shift_labels", "data.ignore_fields"});
  CHECK(notes.ignored_fields.empty());
}

TEST_CASE_METHOD(Reader, "each sequence of a packed row is a sample of its own") {
  const auto packed = [](const std::string& fields) {
    return R"({"input_ids": [5, 9, 20, 33, 7, 0], "attention_mask": [1, 1, 1, 1, 1, 0], )" + fields + "}";
  };
  const std::string positions = R"("position_ids": [0, 1, 2, 0, 1, 0])";
  for (const std::string& fields :
       {positions, std::string(R"("seq_lengths": [3, 2])"), positions + R"(, "seq_lengths": [3, 2])"})
    CHECK(all_of(*open("a.jsonl", packed(fields))) == std::vector<Sample>{{{5, 9}, {9, 20}}, {{33}, {7}}});
  check_mentions(refusal("a.jsonl", packed(positions + R"(, "seq_lengths": [2, 3])")), {"disagree"});
  check_mentions(refusal("a.jsonl", packed(R"("seq_lengths": [3, 3])")), {"add up to 6"});
  check_mentions(refusal("a.jsonl", packed(R"("position_ids": [0, 1, 5, 6, 7, 8])")), {"position_ids[2] is 5"});
  check_mentions(refusal("a.jsonl", packed(R"("position_ids": [2, 3, 4, 5, 6, 7])")), {"position_ids[0] is 2"});
}

TEST_CASE_METHOD(Reader, "a turn that is switched off is no target") {
  const std::string both = shown("a.jsonl", two_answers(""));
  const std::string last = shown("a.jsonl", two_answers(R"(, "weight": 0)"));
  check_mentions(both, {"[b<|im_end|>]", "[d<|im_end|>]"});
  check_mentions(last, {"\nb<|im_end|>\n", "[d<|im_end|>]"});
  for (const std::string name : {"train", "training", "loss", "loss_mask", "loss_weight"}) {
    for (const char* off : {"false", "0.0"})
      CHECK(shown("a.jsonl", two_answers(fmt::format(R"(, "{}": {})", name, off))) == last);
    CHECK(shown("a.jsonl", two_answers(fmt::format(R"(, "{}": true)", name))) == both);
  }
  CHECK(shown("a.jsonl", two_answers(R"(, "masked": true)")) == last);
  check_mentions(refusal("a.jsonl", two_answers(R"(, "loss_weight": 0.5)")), {"messages[1].loss_weight is 0.5"});
  check_mentions(refusal("a.jsonl", R"({"messages": [{"role": "user", "content": "a", "train": true}]})"),
                 {"not the assistant's"});
}

TEST_CASE_METHOD(Reader, "a system prompt beside the messages opens them") {
  CHECK(shown("a.jsonl", two_answers("", R"(, "system": "s")"))
            .starts_with("<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na"));
  check_mentions(refusal("a.jsonl", R"({"system": "s", "prompt": "a", "completion": "b"})"),
                 {"system is", "lists of messages"});
}

TEST_CASE_METHOD(Reader, "preferences and ratings and images and weights are refused unless they are passed over") {
  const std::string clean = shown("a.jsonl", two_answers(""));
  for (const auto& [name, value] : std::map<std::string, std::string>{{"chosen", R"({"from": "gpt", "value": "e"})"},
                                                                      {"rejected_response", R"("e")"},
                                                                      {"label", "false"},
                                                                      {"images", R"(["a.png"])"},
                                                                      {"sample_weight", "2"}}) {
    const std::string row = two_answers("", fmt::format(R"(, "{}": {})", name, value));
    options.rules.passed_over = {};
    check_mentions(refusal("a.jsonl", row), {"a.jsonl: line 1: " + name, "data.ignore_fields"});
    options.rules.passed_over = {name};
    CHECK(shown("a.jsonl", row) == clean);
  }
  CHECK(shown("a.jsonl", two_answers("", R"(, "label": true, "images": [], "chosen": null, "weight": 1)")) == clean);
  check_mentions(refusal("a.jsonl", R"({"prompt": "a", "chosen": "b", "rejected": "c"})"), {"preferences"});
  check_mentions(
      refusal("a.jsonl", R"({"messages": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]})"),
      {"messages[0].content", "text alone"});
  CHECK(notes.ignored_fields.empty());
}

TEST_CASE_METHOD(Reader, "ignored fields are listed, from the cache too") {
  const std::string rows =
      two_answers(R"(, "mood": "calm")", R"(, "id": 1, "none": null)") + two_answers("", R"(, "source": "a")");
  for (int time = 0; time < 2; ++time) {
    notes = {};
    open("a.jsonl", rows);
    CHECK(notes.ignored_fields == std::set<std::string>{"id", "mood", "source"});
  }
  CHECK(passes == 1);
}

TEST_CASE_METHOD(Reader, "a row may have 2000 fields") {
  std::string fields;
  for (int number = 1; number < 2000; ++number) fields += fmt::format(R"(, "f{}": 1)", number);
  CHECK(open("a.jsonl", two_answers("", fields))->count() == 1);
  check_mentions(refusal("a.jsonl", two_answers("", fields + R"(, "more": 1)")), {"line 1", "2,001 fields"});
}

TEST_CASE_METHOD(Reader, "a set whose rows are mostly cut gets a warning") {
  const std::string rows = R"({"input_ids": [1, 2, 3, 4]}{"input_ids": [1, 2, 3]}{"input_ids": [1, 2]})";
  options.sequence_length = 2;
  open("a.jsonl", rows);
  CHECK(warnings().empty());
  options.sequence_length = 1;
  open("a.jsonl", rows);
  check_mentions(warnings(), {"2 of the 3 rows", "data.sequence_length"});
}

}  // namespace shardwise
