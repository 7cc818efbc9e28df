#include "data/open.h"
#include "data/reading.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

std::vector<Sample> rows_of(const std::string& content) {
  const Scratch scratch;
  return all_of(*open_dataset({scratch.write("rows.jsonl", content)}, {.vocabulary = 10, .sequence_length = 3}));
}

}  // namespace

TEST_CASE("a row is one sample with its labels shifted and its tail cut") {
  CHECK(rows_of(R"({"input_ids": [1, 2]}
                   {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [-100, -100, 7, 8, 9, 9]}
                   {"input_ids": [0, 4, 5, 6, 0], "attention_mask": [0, 1, 1, 1, 0], "labels": null}
                   {"input_ids": [9]})") ==
        std::vector<Sample>{{{1}, {2}}, {{1, 2, 3}, {-100, 7, 8}}, {{4, 5}, {5, 6}}, {}});
}

TEST_CASE("rows as people save them read the same") {
  const std::string first = R"({"input_ids": [1, 2]})";
  const std::string second = R"({"id": "x", "input_ids": [3.0, 4, 5], "more": {"a": []}})";
  const std::vector<Sample> expected{{{1}, {2}}, {{3, 4}, {4, 5}}};
  CHECK(rows_of(first + "\n" + second) == expected);
  CHECK(rows_of("\xef\xbb\xbf" + first + "\r\n" + second + "\r\n") == expected);
  CHECK(rows_of(first + "\r" + second + "\r") == expected);
  CHECK(rows_of("\n" + first + " \n\t\n\n" + second + "\n\n") == expected);
}

TEST_CASE("a bad row is refused with its file and line") {
  const auto check = [](const std::string& row, const std::string& cause) {
    check_mentions(refusal_of([&] { rows_of("{\"input_ids\": [1, 2]}\r\n\r\n" + row); }),
                   {"rows.jsonl: line 3", cause});
  };
  check(R"({"input_ids": [1, 10]})", "input_ids[1] is 10");
  check(R"({"input_ids": [1, 2, 3, 4, 5, -100]})", "input_ids[5] is -100");
  check(R"({"input_ids": [1, 4294967297]})", "4294967297");
  check(R"({"input_ids": [1, 2.5]})", "2.5");
  check(R"({"input_ids": "1 2"})", "must be a list");
  check(R"({"input_ids": []})", "must be a list");
  check(R"({"input_ids": [1, 2], "labels": [1]})", "labels has 1 values");
  check(R"({"input_ids": [1, 2], "labels": [1, -1]})", "-100 for no target");
  check(R"({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]})", "one run of ones");
  check(R"({"input_ids": [1, 2], "input_ids": [3, 4]})", "twice");
  check(R"({"text": "hello"})", "the file's first is one of input_ids");
  check(R"({"input_ids": [1, 2)", "not valid JSON");
  check("[1, 2]", "no JSON object");
  check_mentions(refusal_of([] { rows_of("\n"); }), {"no rows"});
  check_mentions(refusal_of([] { rows_of(R"({"input_ids": [1, 2], "labels": [1, -100]})"); }), {"no row has a target"});
}

}  // namespace shardwise
