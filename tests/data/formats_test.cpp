// Text, conversations and Megatron sets: what each becomes, however it was saved.
#include <fmt/format.h>
#include <sys/resource.h>

#include <fstream>

#include "data/files/glob.h"
#include "data/files/write.h"
#include "data/reader.h"
#include "data/subset.h"
#include "runtime/cpu/host_limits.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

using namespace std::string_literals;

std::string with_line_ends(const std::string& text, const std::string& end) {
  std::string changed;
  for (const char letter : text) changed += letter == '\n' ? end : std::string(1, letter);
  return changed;
}

// Of ASCII and é.
std::string in_utf16(const std::string& text, bool big_endian) {
  std::string wide = big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char letter : text) {
    const char low = letter == '\xa9' ? '\xe9' : letter;
    if (letter != '\xc3') wide += big_endian ? std::string{'\0', low} : std::string{low, '\0'};
  }
  return wide;
}

std::vector<std::string> as_people_save(const std::string& text) {
  return {"\xef\xbb\xbf" + text, with_line_ends(text, "\r\n"), with_line_ends(text, "\r"),
          in_utf16(with_line_ends(text, "\r\n"), false), in_utf16(text, true)};
}

template <class Id>
void write_megatron(const Scratch& scratch, char type, const std::vector<Id>& ids,
                    int64_t second_offset = 2 * sizeof(Id)) {
  scratch.write("set.bin", bytes_of(ids));
  scratch.write("set.idx", "MMIDIDX\0\0"s + bytes_of<int64_t>({1}) + type + bytes_of<int64_t>({2, 3}) +
                               bytes_of<int32_t>({2, 3}) + bytes_of<int64_t>({0, second_offset, 0, 1, 2}));
}

}  // namespace

TEST_CASE_METHOD(Reader, "each shape of conversation gives the same sample") {
  const std::string expected =
      "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na\n\nb<|im_end|>\n<|im_start|>assistant\n[c<|im_end|>]";
  const std::string asked = R"({"role": "system", "content": "s"}, {"role": "user", "content": "a\n\nb"})";
  const std::string answer = R"({"role": "assistant", "content": "c", "tool_calls": null})";
  for (const std::string& row :
       {fmt::format(R"({{"id": 4, "prompt": "a", "messages": [{}, {}], "tools": []}})", asked, answer),
        fmt::format(R"({{"prompt": [{}], "completion": [{}]}})", asked, answer),
        R"({"system": "s", "conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]})"s,
        R"({"system": "s", "instruction": "a", "input": "b", "output": "c", "text": "all of it"})"s}) {
    CHECK(shown("rows.jsonl", row) == expected);
  }
}

TEST_CASE_METHOD(Reader, "a completion and its end token are the targets") {
  CHECK(shown("a.jsonl", R"({"prompt": "The ranks", "completion": " share"}
                            {"prompt": "a", "completion": "b<|endoftext|>"})") ==
        "The ranks[ share<|endoftext|>] / a[b<|endoftext|>]");
  options.sequence_length = 2;
  check_mentions(open("b.jsonl", R"({"prompt": "q q q q", "completion": "b"}
                                    {"prompt": "q", "completion": "q q q"}
                                    {"prompt": "q", "completion": ""})")
                     ->summary(),
                 {"3 rows", "prompt_completion", "2 cut, 1 without a target"});
}

TEST_CASE_METHOD(Reader, "documents join into a stream with an end token after each") {
  const Ids ids = stream("a.jsonl", "{\"text\": \"a b\"}\n{\"text\": \"\"}\n{\"text\": \"c\\r\\n\", \"url\": 1}");
  CHECK(tokenizer.decode(ids) == "a b<|endoftext|>c\r\n<|endoftext|>");
  CHECK(tokenizer.decode(stream("mixed.txt", "a\r\nb\nc")) == "a\r\nb\nc<|endoftext|>");
}

TEST_CASE_METHOD(Reader, "files as people save them read the same") {
  std::string text;
  for (int line = 0; line < 9000; ++line)
    text += fmt::format("line {} of the café\n{}", line, line % 7 == 0 ? "\n" : "");
  Ids whole;
  WordCache cache;
  tokenizer.encode(text + "<|endoftext|>", whole, cache);
  for (const std::string& saved : as_people_save(text)) CHECK((stream("my text.txt", saved) == whole));

  const std::string first = R"({"prompt": "café ]}\"", "completion": "b"})";
  const std::string second = R"({"prompt": "c", "completion": "d"})";
  const std::string expected = shown("clean.jsonl", first + "\n" + second + "\n");
  for (const std::string& rows :
       {fmt::format("\n{}\n \n{}", first, second), fmt::format("[\n  {},\n  {}\n]\n", first, second),
        fmt::format("[{},{}]", first, std::string(second).insert(1, "\n")),
        std::string(first).insert(1, "\n  ") + second,
        R"({"Prompt": "café ]}\"", "COMPLETION": "b", "n": [NaN, -Infinity]})" + ("\n" + second)}) {
    for (const std::string& saved : as_people_save(rows)) CHECK(shown("My Rows.JSON", saved) == expected);
  }
  CHECK(shown("noted.jsonl", first + " // a note\n" + second) == expected);
  CHECK(shown("nan.jsonl", R"({"prompt": "\"NaN", "completion": "Infinity", "n": NaN})") ==
        "\"NaN[Infinity<|endoftext|>]");
  CHECK(shown("joined.jsonl", fmt::format("{0}{1}\n{0}{2}", "\xef\xbb\xbf", first, second)) == expected);
}

TEST_CASE_METHOD(Reader, "a document that ends with the end token gets no second one") {
  CHECK(tokenizer.decode(stream("a.jsonl", R"({"text": "a<|endoftext|>"}{"text": "b"})")) ==
        "a<|endoftext|>b<|endoftext|>");
  CHECK(tokenizer.decode(stream("a.txt", "a<|endoftext|>")) == "a<|endoftext|>");
}

TEST_CASE_METHOD(Reader, "rows under another ending are rows with a format, and text only on request") {
  const std::string row = R"({"prompt": "a", "completion": "b"})";
  check_mentions(refusal("rows.txt", row), {".jsonl", "data.format to plain"});
  options.is_plain_text = true;
  CHECK(tokenizer.decode(stream("rows.txt", row)) == row + "<|endoftext|>");
  options.format = RowFormat::prompt_completion;
  CHECK(shown("rows.txt", row) == "a[b<|endoftext|>]");
  options.format = RowFormat::text;
  CHECK_FALSE(holds_rows(scratch.write("empty.jsonl", ""), options));
  CHECK(tokenizer.decode(stream("play.txt", "[Enter]")) == "[Enter]<|endoftext|>");
}

TEST_CASE("two stars in a glob stand for any number of folders") {
  const Scratch scratch;
  for (const char* name : {"d/1.txt", "d/a [x]/2.txt", "d/a [x]/b/3.txt", "d/a [x]/b/4.bin", "d/.git/5.txt"})
    scratch.write(name, "a");
  create_directory_symlink(scratch / "d", scratch / "d/a [x]/circle");
  const auto found = [&](const char* pattern) {
    std::string names;
    for (const Path& path : find_files({scratch / pattern})) names += path.stem();
    return names;
  };
  CHECK(found("d/**/*.txt") == "123");
  CHECK(found("**.txt") == "123");
  CHECK(found("d/**") == "1234");
  CHECK(found("**/b/**/*.bin") == "4");
  CHECK(found("d/*/*.txt") == "2");
}

TEST_CASE_METHOD(Reader, "a file that changes while it is tokenised is an error and stays out of the cache") {
  const bool keeps_its_time = GENERATE(false, true);
  const Path path = scratch.write("a.txt", "The ranks");
  const auto time = last_write_time(path) - std::chrono::hours(1);
  last_write_time(path, time);
  options.on_progress = [&](const Path&, int64_t, int64_t) {
    File::create(path, /*keep=*/true).write_at(4, std::as_bytes(std::span("b", 1)));
    if (keeps_its_time) last_write_time(path, time);
  };
  check_mentions(refusal_of([&] { TokenFile(path, options); }), {"a.txt", "was changed"});
  CHECK(std::filesystem::is_empty(options.cache));
}

TEST_CASE_METHOD(Reader, "ids that are cut short or overwritten under a run are an error that names their file") {
  options.sequence_length = 2;
  const Path path = scratch.write("a.bin", bytes_of<uint16_t>({400, 401, 402}));
  last_write_time(path, last_write_time(path) - std::chrono::hours(1));
  const auto set = open_dataset({path}, options);
  const File file = File::create(path, /*keep=*/true);
  GENERATE(false, true) ? file.truncate(0) : file.write_at(0, std::as_bytes(std::span("\1", 1)));
  check_mentions(refusal_of([&] { sample_of(*set, 0); }), {"a.bin", "was changed"});
}

TEST_CASE_METHOD(Reader, "opening a set reads no row, even where all are cut") {
  const auto reads = [] {
    std::ifstream counts("/proc/self/io");
    int64_t count = 0;
    for (std::string name; name != "syscr:" && counts;) counts >> name >> count;
    return count;
  };
  if (!exists(Path("/proc/self/io"))) {
    WARN("this kernel does not count reads");
    return;
  }
  std::string rows;
  for (int row = 0; row < 2000; ++row) rows += R"({"input_ids": [1, 2, 3, 4]})";
  options.sequence_length = 2;
  open("a.jsonl", rows);
  const int64_t before = reads();
  const auto set = open("a.jsonl", rows);
  CHECK(reads() - before < 100);
  all_of(*set);
  CHECK(reads() - before > 2000);
}

TEST_CASE_METHOD(Reader, "a cache file with a changed byte is made anew") {
  const Ids first = stream("a.txt", "The ranks");
  for (const Path& path : std::filesystem::directory_iterator(options.cache))
    File::create(path, /*keep=*/true).write_at(32, std::as_bytes(std::span("\0\0", 2)));
  CHECK(stream("a.txt", "The ranks") == first);
  CHECK(passes == 2);
}

TEST_CASE_METHOD(Reader, "a set may have more files than a process may have open or mapped") {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit few{64, limit.rlim_max};
  std::vector<Path> paths;
  for (uint16_t id = 300; id < 500; ++id)
    paths.push_back(scratch.write(fmt::format("{}.bin", id), bytes_of<uint16_t>({id})));
  options.sequence_length = 199;
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
  const auto set = open_dataset(paths, options);
  const Sample sample = sample_of(*set, 0);
  ::setrlimit(RLIMIT_NOFILE, &limit);
  CHECK(sample.second.back() == 499);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) CHECK(!line.ends_with(".bin"));
}

TEST_CASE_METHOD(Reader, "rows that are written as ids train as the rows themselves do") {
  const std::string rows = R"({"instruction": "a", "output": "b"})";
  const Path input = scratch.write("rows.jsonl", rows);
  for (int time = 0; time < 2; ++time) CHECK(write_id_rows(scratch / "ids.jsonl", {input}, options) == 1);
  CHECK(shown("again.jsonl", text_of(scratch / "ids.jsonl")) == shown("rows.jsonl", rows));
  check_mentions(refusal_of([&] { write_id_rows(input, {scratch / "ids.jsonl"}, options); }), {"not replaced"});
  check_mentions(refusal_of([&] { write_id_rows(scratch / "ids.jsonl", {scratch / "ids.jsonl"}, options); }),
                 {"is an input too"});
  check_mentions(refusal_of([&] { write_shard(scratch / "a.bin", {input}, options); }), {".jsonl"});
}

TEST_CASE_METHOD(Reader, "what is ambiguous or broken is refused with file and line") {
  const std::string good = R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})";
  const auto check = [&](const std::string& row, const std::string& cause) {
    check_mentions(refusal("rows.jsonl", good + "\n\n" + row + "\n{"), {"rows.jsonl: line 3", cause});
  };
  check(R"({"messages": [], "conversations": []})", "data.format");
  check(R"({"text": "a"})", "a file of its own");
  check(R"({"question": "a"})", "\"question\"");
  check(R"({"messages": [{"role": 1, "content": "a"}]})", "messages[0].role is 1");
  check(R"({"messages": ["a"]})", "messages[0] is \"a\"");
  check(R"({"messages": [{"role": "user", "content": null}]})", "messages[0].content is null");
  check(R"({"messages": [{"role": "assistant", "tool_calls": "[{"}]})", "messages[0].tool_calls");
  check(R"({"messages": [)", "does not end");
  check("{\"messages\": \"caf\xe9\"}", "UTF-8");
  check_mentions(refusal("a.json", "[\n" + good + "\n" + good + "]"), {"a.json: line 3", "comma"});
  check_mentions(refusal("a.json", "[\n" + good + ",\n"), {"line 3", "ends inside"});
  check_mentions(refusal("a.json", "[" + good + "]\n[]"), {"line 2", "follows the end"});
  check_mentions(refusal("a.txt", std::string(70'000, '\n') + "a b\ncaf\xe9"), {"a.txt: line 70002", "UTF-8"});
  check_mentions(refusal("a.txt", "\xff\xfe\n\0\0\xd8x\0"s), {"a.txt: line 2", "UTF-16"});
  check_mentions(refusal("a.jsonl", "{\"text\": \"" + std::string(65 << 20, 'a')), {"line 1", "64.0 MiB"});
  check_mentions(refusal("a.jsonl", "{\"text\": " + std::string(1 << 20, '[') + "}"), {"line 1", "64 deep"});
  CHECK(std::filesystem::is_empty(options.cache));

  options.format = RowFormat::text;
  CHECK(tokenizer.decode(stream("b.jsonl", R"({"text": "t", "prompt": "a", "completion": "b"})")) == "t<|endoftext|>");
}

TEST_CASE_METHOD(Reader, "a text is tokenised once for its content and its tokenizer") {
  const Ids first = stream("a.txt", "The ranks");
  CHECK(stream("another name.txt", "The ranks") == first);
  CHECK(passes == 1);
  CHECK(stream("a.txt", "The banks") != first);
  for (const auto& entry : std::filesystem::directory_iterator(options.cache)) resize_file(entry, file_size(entry) / 2);
  CHECK(stream("a.txt", "The ranks") == first);
  tokenizer = Tokenizer(256);
  CHECK(stream("a.txt", "The ranks").size() == 10);
  CHECK(passes == 4);
}

TEST_CASE_METHOD(Reader, "memory does not grow with the corpus") {
  const bool rows = GENERATE(false, true);
  const auto open_corpus = [&](int blocks) {
    const std::string line =
        rows ? "{\"prompt\": \"The ranks\", \"completion\": \" share\"}\n" : "The ranks share their weights.\n";
    const Path path = scratch / (rows ? "corpus.jsonl" : "corpus.txt");
    Appender file(File::create(path));
    for (int count = 0; count < blocks * 100'000; ++count) file.add(line.data(), line.size());
    file.flush();
    const auto set = open_dataset({path}, options);
    for (int64_t index = 0; index < set->count(); index += 997) sample_of(*set, index);
    return peak_resident_bytes();
  };
  const int64_t small = open_corpus(2);
  CHECK(open_corpus(20) - small < 12 << 20);
}

TEST_CASE_METHOD(Reader, "a shard has the stream's ids in the width that they need") {
  const Path input = scratch.write("a.txt", "The ranks");
  for (const int32_t end : {65535, 65536}) {
    tokenizer = Tokenizer(end);
    options.vocabulary = end + 1;
    CHECK(write_shard(scratch / "a.bin", {input, input}, options) == 20);
    const std::string shard = text_of(scratch / "a.bin");
    CHECK(shard.substr(0, 12) == bytes_of(end == 65535 ? std::vector{20240520, 1, 20} : std::vector{20240801, 7, 20}));
    CHECK(tokenizer.decode(stream("b.bin", shard)) == "The ranks<|endoftext|>The ranks<|endoftext|>");
  }
  check_mentions(refusal_of([&] { write_shard(input, {input}, options); }), {"not replaced"});
}

TEST_CASE("a Megatron set is read in the type that its index gives") {
  const Scratch scratch;
  const auto read = [&](const char* name) {
    return sample_of(*open_dataset(find_files({scratch / name}), {70'001, 4}), 0);
  };
  write_megatron<int32_t>(scratch, 4, {1, 70'000, 3, 4, 5});
  for (const char* name : {"set", "set.idx", "set.bin", "set.*"})
    CHECK(read(name) == Sample{{1, 70'000, 3, 4}, {70'000, 3, 4, 5}});
  CHECK(find_files({scratch / "*"}).size() == 1);
  write_megatron<uint16_t>(scratch, 8, {1, 65'000, 3, 4, 5});
  CHECK(read("set").first[1] == 65'000);
  const auto refusal = [&] { return refusal_of([&] { read("set"); }); };
  write_megatron<int16_t>(scratch, 3, {1, -2, 3, 4, 5});
  check_mentions(refusal(), {"set.bin: token 1", "negative"});
  write_megatron<int64_t>(scratch, 5, {1, (int64_t{1} << 32) + 2, 3, 4, 5});
  check_mentions(refusal(), {"token 1", "huge"});
  write_megatron<float>(scratch, 7, {1, 2, 3, 4, 5});
  check_mentions(refusal(), {"set.idx", "no integer type"});
  write_megatron<uint16_t>(scratch, 8, {1, 2, 3, 4});
  check_mentions(refusal(), {"more data"});
  write_megatron<uint16_t>(scratch, 8, {1, 2, 3, 4, 5}, 1 << 30);
  check_mentions(refusal(), {"sequence 1"});
}

TEST_CASE("held-out samples and the rest make up the set") {
  const Scratch scratch;
  std::vector<uint16_t> ids(101);
  for (size_t at = 0; at < ids.size(); ++at) ids[at] = static_cast<uint16_t>(at + 300);
  const std::shared_ptr<const Dataset> set = open_dataset({scratch.write("a.bin", bytes_of(ids))}, {500, 1});
  for (const int64_t held : {1, 7, 50, 99}) {
    const Split split = hold_out(set, held, INT64_MAX, 1);
    const std::vector<Sample> rest = all_of(*split.rest);
    std::vector<Sample> both;
    std::ranges::merge(rest, all_of(*split.held), back_inserter(both));
    CHECK(both == all_of(*set));
    CHECK(split.held->count() == held);
    CHECK(std::ranges::includes(all_of(*split.held), all_of(*hold_out(set, held, 3, 1).held)));
  }
  CHECK(all_of(*hold_out(set, 7, 7, 1).held) != all_of(*hold_out(set, 7, 7, 2).held));
}

}  // namespace shardwise
