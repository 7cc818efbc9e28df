// Compressed files, CSV and other column names. tests/other_tools.py has Parquet and Arrow, which need pyarrow.
#include <zlib.h>
#include <zstd.h>

#include "data/files/glob.h"
#include "data/reader.h"

namespace shardwise {
namespace {

std::string gzipped(std::string text) {
  z_stream stream{};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string zstd_packed(const std::string& text) {
  const std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);  // as the zstd program does
  std::string packed(ZSTD_compressBound(text.size()), '\0');
  packed.resize(ZSTD_compress2(context.get(), packed.data(), packed.size(), text.data(), text.size()));
  return packed;
}

std::string as_utf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char letter : ascii) wide.append({letter, '\0'});
  return wide;
}

// Several of the pieces in which files are read.
std::string many_rows() {
  std::string rows;
  for (int row = 0; row < 9000; ++row)
    rows += fmt::format(R"({{"input_ids": [{}, {}, 3], "_": "{:40}"}})"
                        "\n",
                        row % 499, row / 499, row);
  return rows;
}

constexpr const char* clean_rows = R"({"prompt": "a, b; \"c\"", "completion": " one\ntwo"}
{"prompt": "12", "completion": ""}
)";

}  // namespace

TEST_CASE("gzip and zstd give what the plain file does, also in several parts") {
  Reader reader;
  const std::string rows = many_rows();
  const std::vector<Sample> expected = all_of(*reader.open("plain.jsonl", rows));
  for (const auto& [name, pack] :
       {std::pair<const char*, std::function<std::string(std::string)>>{"a.jsonl.gz", gzipped},
        {"a.JSONL.zst", zstd_packed}}) {
    CAPTURE(name);
    CHECK((all_of(*reader.open(name, pack(rows))) == expected));
    CHECK((all_of(*reader.open(name, pack(rows.substr(0, 100'001)) + pack("") + pack(rows.substr(100'001)))) ==
           expected));
    CHECK((all_of(*reader.open(name, pack(as_utf16(rows)))) == expected));
    CHECK(reader.stream(std::string("text") + Path(name).extension().string(), pack("a\r\nb\r\n")) ==
          reader.stream("text.txt", "a\nb\n"));
  }
}

TEST_CASE("a compressed file that is cut or damaged is refused by name") {
  Reader reader;
  const bool is_gzip = GENERATE(true, false);
  const std::string name = is_gzip ? "a.jsonl.gz" : "a.jsonl.zst";
  const std::string packed = is_gzip ? gzipped(many_rows()) : zstd_packed(many_rows());
  for (const size_t length : {size_t{5}, packed.size() / 2, packed.size() - 1})
    check_mentions(reader.refusal(name, packed.substr(0, length)), {name, "ends in the middle"});
  for (const size_t at : {packed.size() / 2, packed.size() - 2}) {
    std::string damaged = packed;
    damaged[at] ^= 4;
    check_mentions(reader.refusal(name, damaged), {name + ": "});
  }
  check_mentions(reader.refusal(name, packed + "more"), {name, "damaged"});
  check_mentions(reader.refusal(name, clean_rows), {name, "neither gzip nor zstd"});
}

TEST_CASE("CSV and TSV as spreadsheets save them give what JSON rows do") {
  Reader reader;
  const std::string expected = reader.shown("a.jsonl", clean_rows);
  const std::string commas = "prompt,completion\n\"a, b; \"\"c\"\"\",\" one\ntwo\"\n12,\n";
  const std::string tabs = "prompt\tcompletion\r\na, b; \"c\"\t\" one\r\ntwo\"\r\n12\t\r\n";
  for (const auto& [name, saved] : std::vector<std::pair<std::string, std::string>>{
           {"a.csv", commas},
           {"a.csv.gz", gzipped(commas)},
           {"a.tsv", as_utf16(tabs)},
           {"b.CSV", "\xef\xbb\xbfPrompt; Completion \r\n\"a, b; \"\"c\"\"\";\" one\ntwo\"\r\n;\r\n\r\n12;\r\n"},
           {"c.csv", "sep=|\rprompt|completion\ra, b; \"c\"|\" one\rtwo\"\r12|"},
           {"d.csv", "My rows, second draft;;\n;;\n;prompt;completion\n0;\"a, b; \"\"c\"\"\";\" one\ntwo\"\n1;12;\n"},
           {"e.csv", "prompt, completion\n\"a, b; \"\"c\"\"\", \" one\ntwo\"\n12, \n"}}) {
    CAPTURE(name);
    CHECK(reader.shown(name, saved) == expected);
  }
  CHECK(reader.shown("ids.csv", "input_ids,weight\n\"[1, 2]\",1\n") ==
        reader.shown("ids.jsonl", R"({"input_ids": [1, 2]})"));
  CHECK(reader.stream("one.csv", "text\nHello, world\n") == reader.stream("one.jsonl", R"({"text": "Hello, world"})"));
}

TEST_CASE("a CSV file that is cut or damaged is refused with its line") {
  Reader reader;
  const auto refusal = [&](const char* rows) {
    return reader.refusal("a.csv", std::string("prompt,completion\n\"a\nb\",c\n") + rows);
  };
  check_mentions(refusal("d,\"e"), {"a.csv: line 4", "cut short"});
  check_mentions(refusal("d"), {"a.csv: line 4", "1 cell", "cut short"});
  check_mentions(refusal("d,e,f\n"), {"a.csv: line 4", "3 cells", "in quotes"});
  check_mentions(refusal("d,\xe9\n"), {"a.csv: line 4", "UTF-8"});
  check_mentions(reader.refusal("a.csv", "text,text\na,b\n"), {"a.csv: line 1", "2 columns named"});
  check_mentions(reader.refusal("a.csv", "prompt,completion,weight\na,b,0.5\n"), {"a.csv: line 2", "weight"});
  check_mentions(reader.refusal("a.csv", "prompt,completion\n"), {"a.csv: has no rows"});
}

TEST_CASE("other column names are proposed, and then read") {
  Reader reader;
  const std::string rows = R"({"id": "7", "Question": "a", "answer": "b", "text": "c"})";
  const std::string table = "Title\nid;question;answer\n7;a, a;b\n";
  check_mentions(reader.refusal("a.csv", table), {"data.columns", R"({"prompt":"question","completion":"answer"})"});
  check_mentions(reader.refusal("a.jsonl", R"({"chat": [{"role": "user", "content": "a"}]})"),
                 {R"({"messages":"chat"})"});
  const std::string expected = reader.shown("a.jsonl", R"({"prompt": "a", "completion": "b"})");
  reader.options.columns = {{"prompt", "question"}, {"completion", "answer"}};
  CHECK(reader.shown("a.jsonl", rows) == expected);
  CHECK(reader.notes.ignored_fields == std::set<std::string>{"id", "text"});
  CHECK(reader.shown("a.csv", table).starts_with("a, a[b"));
  reader.options.columns = {{"prompt", "answer"}, {"completion", "question"}};
  CHECK(reader.shown("a.jsonl", rows).starts_with("b[a"));
  reader.options.columns = {{"prompt", "question"}, {"completion", "anwser"}};
  check_mentions(reader.refusal("a.jsonl", rows), {"line 1", "data.columns.completion", "Did you mean answer?"});
}

TEST_CASE("a folder from save_to_disk stands for the files that it lists") {
  const Scratch scratch;
  for (const char* split : {"train", "test"}) {
    create_directory(scratch / split);
    for (const char* name : {"a.arrow", "b.arrow", "cache-1.arrow"}) scratch.write(Path(split) / name, "");
    scratch.write(Path(split) / "state.json", R"({"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]})");
  }
  scratch.write("dataset_dict.json", R"({"splits": ["train", "test"]})");
  CHECK(find_files({scratch.path()}) == std::vector{scratch / "train/b.arrow", scratch / "train/a.arrow"});
  CHECK(find_files({scratch.path()}, {.splits = {"validation", "test"}}) == find_files({scratch / "test"}));
  check_mentions(refusal_of([&] { find_files({scratch.path()}, {.splits = {"validation"}}); }),
                 {"train and test", "dataset_test_split"});
  remove(scratch / "train/a.arrow");
  check_mentions(refusal_of([&] { find_files({scratch.path()}); }), {"a.arrow is missing"});
}

}  // namespace shardwise
