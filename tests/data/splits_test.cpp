#include "data/files/splits.h"

#include "support/catch.h"

namespace shardwise {

using FileList = std::vector<std::string>;

TEST_CASE("a data set's card says which files make a config and a split") {
  const FileList files{"README.md", "all/train-0.parquet", "all/test-0.parquet", "2024/a/x.jsonl", "2024/y.jsonl"};
  const std::string card = R"(---
configs:
- config_name: all
  data_files: [{split: train, path: all/train-*}, {split: held, path: [all/test-*]}]
- {config_name: 2024, data_files: "2024/**/*.jsonl"}
---
# A title: with [no YAML
)";
  CHECK(files_of_split("a/b", files, card, {{"held"}, "all"}) == FileList{"all/test-0.parquet"});
  CHECK(files_of_split("a/b", files, card, {{"train"}, "2024"}) == FileList{"2024/a/x.jsonl", "2024/y.jsonl"});
  check_mentions(refusal_of([&] { files_of_split("a/b", files, card, {}); }), {"several configs", "all or 2024"});
  check_mentions(refusal_of([&] { files_of_split("a/b", files, card, {{"test"}, "all"}); }), {"held and train"});
}

TEST_CASE("without a card the names of the files give the splits") {
  const auto of_split = [](const FileList& files, const char* split) {
    return files_of_split("set", files, "", {{split}});
  };
  CHECK(of_split({"data/train_sft-00000-of-00001.parquet", "data/train_gen-00000-of-00001.parquet"}, "train_sft") ==
        FileList{"data/train_sft-00000-of-00001.parquet"});
  CHECK(of_split({"my_train.csv", "dev.csv", "contest.csv"}, "validation") == FileList{"dev.csv"});
  CHECK(of_split({"Test/0.jsonl.gz", "train/0.jsonl.gz"}, "test") == FileList{"Test/0.jsonl.gz"});
  CHECK(of_split({"b.parquet", "a.parquet", ".cache/c.parquet", "dataset_info.json"}, "train") ==
        FileList{"a.parquet", "b.parquet"});
  check_mentions(refusal_of([&] { of_split({"data/train-00000-of-00002.parquet"}, "train"); }), {"only 1 of the 2"});
  check_mentions(refusal_of([&] { of_split({"train.csv", "train.parquet"}, "train"); }), {"the same rows twice"});
}

}  // namespace shardwise
