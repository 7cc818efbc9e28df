// Text, conversations and Megatron sets: what each becomes, however it was saved.
#include <fmt/format.h>

#include "data/files/token_file.h"
#include "data/open.h"
#include "data/reading.h"
#include "data/subset.h"
#include "runtime/cpu/host_limits.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

using namespace std::string_literals;

struct Reader {
  std::unique_ptr<Dataset> open(const Path& name, const std::string& content) {
    return open_dataset({scratch.write(name, content)}, options);
  }
  // Each sample's text, with brackets around each run of targets.
  std::string shown(const Path& name, const std::string& content) {
    std::string text;
    for (const auto& [ids, targets] : all_of(*open(name, content))) {
      text += (text.empty() ? "" : " / ") + tokenizer.decode({ids.data(), 1});
      for (size_t at = 0; at < targets.size(); ++at) {
        if (targets[at] >= 0 && (at == 0 || targets[at - 1] < 0)) text += '[';
        if (targets[at] >= 0 || at + 1 < ids.size())
          text += tokenizer.decode({targets[at] < 0 ? &ids[at + 1] : &targets[at], 1});
        if (targets[at] >= 0 && (at + 1 == targets.size() || targets[at + 1] < 0)) text += ']';
      }
    }
    return text;
  }
  Ids stream(const Path& name, const std::string& content) {
    const TokenFile file(scratch.write(name, content), options);
    Ids ids(file.count());
    file.read(0, ids);
    return ids;
  }
  std::string refusal(const Path& name, const std::string& content) {
    return refusal_of([&] { open(name, content); });
  }

  Scratch scratch;
  Tokenizer tokenizer = Tokenizer::open(fixtures() / "text/qwen", std::nullopt);
  ChatTemplate chat{tokenizer, "chatml", ""};
  int passes = 0;  // over a file, to tokenise it
  DataOptions options{.vocabulary = 500,
                      .sequence_length = 200,
                      .tokenizer = [this]() -> const Tokenizer& { return tokenizer; },
                      .chat = [this]() -> const ChatTemplate& { return chat; },
                      .cache = scratch / "the cache",
                      .threads = 3,
                      .on_progress = [this](const Path&, int64_t, int64_t) { ++passes; }};
};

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
  PieceCache cache;
  tokenizer.encode(text + "<|endoftext|>", whole, cache);
  for (const std::string& saved : as_people_save(text)) CHECK((stream("my text.txt", saved) == whole));

  const std::string first = R"({"prompt": "café ]}\"", "completion": "b"})";
  const std::string second = R"({"prompt": "c", "completion": "d"})";
  const std::string expected = shown("clean.jsonl", first + "\n" + second + "\n");
  for (const std::string& rows :
       {fmt::format("\n{}\n \n{}", first, second), fmt::format("[\n  {},\n  {}\n]\n", first, second),
        fmt::format("[{},{}]", first, std::string(second).insert(1, "\n"))}) {
    for (const std::string& saved : as_people_save(rows)) CHECK(shown("My Rows.JSON", saved) == expected);
  }
}

TEST_CASE_METHOD(Reader, "what is ambiguous or broken is refused with file and line") {
  const std::string good = R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})";
  const auto check = [&](const std::string& row, const std::string& cause) {
    check_mentions(refusal("rows.jsonl", good + "\n\n" + row + "\n{"), {"rows.jsonl: line 3", cause});
  };
  check(R"({"messages": [], "conversations": []})", "data.format");
  check(R"({"text": "a"})", "a file of its own");
  check(R"({"question": "a"})", "\"question\"");
  check(R"({"messages": [{"role": "tool", "content": "a"}]})", "messages[0].role is \"tool\"");
  check(R"({"messages": [{"role": "user", "content": null}]})", "messages[0].content is null");
  check(R"({"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]})", "tool_calls");
  check("{\"messages\": \"caf\xe9\"}", "UTF-8");
  check_mentions(refusal("a.json", "[\n" + good + "\n" + good + "]"), {"a.json: line 3", "comma"});
  check_mentions(refusal("a.json", "[\n" + good + ",\n"), {"line 3", "ends inside"});
  check_mentions(refusal("a.json", "[" + good + "]\n[]"), {"line 2", "follows the end"});
  check_mentions(refusal("a.json", "{\n  \"text\": \"a\"\n}"), {"line 1", "one line"});
  check_mentions(refusal("a.txt", std::string(70'000, '\n') + "a b\ncaf\xe9"), {"a.txt: line 70002", "UTF-8"});
  check_mentions(refusal("a.txt", "\xff\xfe\n\0\0\xd8x\0"s), {"a.txt: line 2", "UTF-16"});
  check_mentions(refusal("a.jsonl", "{\"text\": \"" + std::string(65 << 20, 'a')), {"line 1", "64.0 MiB"});
  check_mentions(refusal("a.jsonl", "{\"text\": " + std::string(1 << 20, '[')), {"line 1", "64 deep"});
  CHECK(std::filesystem::is_empty(options.cache));

  options.format = RowFormat::text;
  CHECK(tokenizer.decode(stream("b.jsonl", R"({"text": "t", "prompt": "a", "completion": "b"})")) == "t<|endoftext|>");
}

TEST_CASE_METHOD(Reader, "a text is tokenised once for its content and its tokenizer") {
  const Ids first = stream("a.txt", "The ranks");
  CHECK(stream("another name.txt", "The ranks") == first);
  CHECK(passes == 1);
  CHECK(stream("a.txt", "The banks") != first);
  for (const auto& entry : std::filesystem::directory_iterator(options.cache)) resize_file(entry, file_size(entry) - 1);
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
