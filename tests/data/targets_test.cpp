// No target is lost or changed in silence. Each refusal's advice is followed, and must give the right sample.
#include "data/files/cache_folder.h"
#include "data/reader.h"

namespace shardwise {
namespace {

std::string row_with_call(const std::string& call, const std::string& more = "") {
  return fmt::format(
      R"({{"messages": [{{"role": "user", "content": "q"}}, {{"role": "assistant", "tool_calls": {}}}]{}}})", call,
      more);
}

constexpr const char* plain_call = R"([{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}])";
constexpr const char* text_only =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

// The JSON value with which a message ends, before its full stop.
Json advised_value(const std::string& message, const std::string& after) {
  const size_t start = message.rfind(after) + after.size();
  return parse_own_json(message.substr(start, message.find_last_of("]}") + 1 - start));
}

}  // namespace

TEST_CASE_METHOD(Reader, "the built-in templates write tools, calls and their results") {
  const std::string row =
      fmt::format(R"({{"tools": [{{"name": "f"}}], "messages": [{{"role": "system", "content": "s"}},
    {{"role": "user", "content": "q"}}, {{"role": "assistant", "content": null, "tool_calls": {}}},
    {{"role": "tool", "content": "2"}}, {{"role": "assistant", "content": "a"}}]}})",
                  plain_call);
  options.sequence_length = 2000;
  check_mentions(shown("a.jsonl", row),
                 {"system\ns\n\n", "<tools>\n{\"name\": \"f\"}\n</tools>",
                  "assistant\n[<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call><|im_end|>]",
                  "user\n<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n[a<|im_end|>]"});
  tokenizer = Tokenizer::open(fixtures() / "text/llama3", std::nullopt);
  chat.emplace(tokenizer, ChatChoice{"llama3"});
  options.vocabulary = tokenizer.size();
  check_mentions(shown("a.jsonl", row),
                 {"\n{\"name\": \"f\"}<|eot_id|>", "[{\"name\": \"f\", \"parameters\": {\"a\": 1}}<|eot_id|>]",
                  "ipython<|end_header_id|>\n\n2<|eot_id|>"});
}

TEST_CASE_METHOD(Reader, "chatml keeps a model's own template for plain turns, and adds the calls that it lacks") {
  const Path folder = scratch.copy(fixtures() / "text/qwen", "tokenizer");
  write_file(folder / "chat_template.jinja", std::string("own \n") + text_only + "\n");
  tokenizer = Tokenizer::open(folder, std::nullopt);
  const std::string plain =
      R"({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]})";
  chat.emplace(tokenizer, ChatChoice{});
  const std::string by_own = shown("a.jsonl", plain);
  check_mentions(refusal("b.jsonl", row_with_call(plain_call)), {"leaves out tool_calls", "chatml"});
  chat.emplace(tokenizer, ChatChoice{"chatml"});
  CHECK(shown("a.jsonl", plain) == by_own);
  check_mentions(shown("b.jsonl", row_with_call(plain_call)), {"[<tool_call>\n{\"name\": \"f\""});
}

TEST_CASE_METHOD(Reader, "a call's arguments give the same tokens in every spelling") {
  const std::string source = GENERATE("",
                                      "{% for m in messages %}{{ m.content or '' }}{% for c in m.tool_calls %}{{ "
                                      "c.function.name + c.function.arguments }}"
                                      "{% endfor %}<|im_end|>{% endfor %}");
  if (!source.empty()) use_template(source);
  const std::string expected = shown("a.jsonl", row_with_call(plain_call));
  check_mentions(expected, {R"({"a": 1})"});
  for (const std::string& call : {std::string(R"([{"function": {"name": "f", "arguments": "{\"a\":1}"}}])"),
                                  std::string(R"({"name": "f", "arguments": {"a": 1}})"),
                                  std::string(R"([{"name": "f", "parameters": {"a": 1}}])"), json_text(plain_call)})
    CHECK(shown("b.jsonl", row_with_call(call, R"(, "tools": "null")")) == expected);
  const Json messages = parse_own_json(row_with_call(plain_call))["messages"];
  CHECK(shown("c.jsonl", json_text(Json{{"messages", json_text(messages)}})) == expected);
}

TEST_CASE_METHOD(Reader, "what a template leaves out is refused, until data.ignore_fields lists it") {
  use_template(
      "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
      "{% if add_generation_prompt %}assistant:{% endif %}");
  const std::string row =
      fmt::format(R"({{"tools": [{{"name": "f"}}], "messages": [{{"role": "system", "content": "s"}},
    {{"role": "user", "content": "q"}}, {{"role": "assistant", "tool_calls": {}}},
    {{"role": "assistant", "content": "a", "thinking": "t"}}]}})",
                  plain_call);
  const std::string message = refusal("a.jsonl", row);
  check_mentions(message, {"reasoning", "system turns", "tool_calls", "tools"});
  options.rules.passed_over = advised_value(message, "data.ignore_fields to ").get<std::vector<std::string>>();
  // The turn that has lost its call is no target, or it would teach the model to say nothing.
  const std::string sample = shown("a.jsonl", row);
  check_mentions(sample, {"user:q<|im_end|>assistant:<|im_end|>assistant:[a<|im_end|>]"});
}

TEST_CASE_METHOD(Reader, "an unknown role is refused, until data.roles says what it is") {
  const std::string row = R"({"conversations": [{"from": "human", "value": "q"}, {"from": "bot", "value": "a"}]})";
  check_mentions(refusal("a.jsonl", row), {"conversations[1].role is \"bot\"", R"({"bot": "assistant"})"});
  options.rules.roles = {{"bot", "assistant"}};
  check_mentions(shown("a.jsonl", row), {"assistant\n[a<|im_end|>]"});
}

TEST_CASE_METHOD(Reader, "TRL's two flags make prompts targets too") {
  options.rules.completion_only_loss = options.rules.assistant_only_loss = false;
  for (const char* row :
       {R"({"prompt": "one two", "completion": " three"})", R"({"instruction": "q", "output": "a"})"}) {
    const auto [ids, targets] = sample_of(*open("a.jsonl", row), 0);
    CHECK(Ids(ids.begin() + 1, ids.end()) == Ids(targets.begin(), targets.end() - 1));
  }
}

TEST_CASE_METHOD(Reader, "every token of a text but the first is a target once, whatever the length") {
  std::string rows;
  for (int row = 0; row < 9; ++row) rows += fmt::format("{{\"text\": \"row {} of nine\"}}\n", row);
  const Ids all = stream("a.jsonl", rows);
  for (options.sequence_length = 1; options.sequence_length < std::ssize(all) + 9; options.sequence_length += 7) {
    Ids seen;
    for (const auto& [ids, targets] : all_of(*open("a.jsonl", rows)))
      seen.insert(seen.end(), targets.begin(), targets.end());
    CHECK(seen == Ids(all.begin() + 1, all.end()));
  }
  options.rules.joins_text = false;
  CHECK(open("a.jsonl", rows + R"({"text": ""})")->count() == 9);
  check_mentions(refusal("b.jsonl", R"({"text": "a", "weight": 0})"), {"weight is 0"});
}

TEST_CASE_METHOD(Reader, "a row is not cut at a length that nobody set") {
  options.sequence_length = 3;
  options.may_cut_rows = false;
  CHECK(open("a.jsonl", R"({"input_ids": [1, 2, 3, 4]})")->count() == 1);
  check_mentions(refusal("a.jsonl", R"({"input_ids": [1, 2, 3, 4, 5]})"),
                 {"row 1 has 5 tokens", "data.sequence_length to 3"});
}

TEST_CASE_METHOD(Reader, "a row that just exceeds LongRoPE's short context keeps its last token as an input") {
  options.short_context = 3;
  const auto set =
      open("a.jsonl", R"({"input_ids": [1, 2, 3]} {"input_ids": [1, 2, 3, 4]} {"input_ids": [1, 2, 3, 4, 5]})");
  CHECK(all_of(*set) ==
        std::vector<Sample>{{{1, 2}, {2, 3}}, {{1, 2, 3, 4}, {2, 3, 4, -100}}, {{1, 2, 3, 4}, {2, 3, 4, 5}}});
  CHECK(set->shape(1).targets == 3);
}

TEST_CASE_METHOD(Reader, "a misspelt column is refused") {
  check_mentions(refusal("a.jsonl", R"({"instruction": "q", "inptu": "c", "output": "a"})"),
                 {"inptu", "Did you mean input?"});
  check_mentions(refusal("a.jsonl", R"({"input_ids": [1, 2], "lables": [-100, 2]})"), {"Did you mean labels?"});
  options.columns = {{"text", "redacted"}};
  check_mentions(refusal("a.jsonl", R"({"text": "a", "redacted_text": "b"})"), {"has no field \"redacted\""});
  options.columns = {{"instruction", "q"}, {"output", "a"}, {"input", "contxt"}};
  open("a.jsonl", R"({"q": "q", "context": "c", "a": "a"})");
  check_mentions(refusal_of([&] { check_columns_occur(options.columns, notes); }), {"contxt", "Did you mean context?"});
}

TEST_CASE_METHOD(Reader, "a proposed data.columns gives the answer as the target, and doubt gives no proposal") {
  const std::string row = R"({"id": "7", "answer": "yes", "question": "why"})";
  options.columns = advised_value(refusal("a.jsonl", row), "\"columns\": ");
  CHECK(shown("a.jsonl", row).starts_with("why[yes"));
  options.columns = {};
  for (const char* rows : {"question,answer\nHow many?,12\n", "instruction,input,response\nAdd,one and two,three\n",
                           "context,question,answer\na,b,c\n", "left,right\na,b\n"}) {
    const std::string message = refusal("a.csv", rows);
    check_mentions(message, {"data.columns"});
    CHECK(message.find("for example") == std::string::npos);
  }
}

TEST_CASE_METHOD(Reader, "a row of data is never taken for a CSV file's header") {
  CHECK(open("a.csv", "prompt,completion,topic\na,b,c\nInstruction,Output,System\nd,e,f\n")->count() == 3);
  options.rules.joins_text = false;
  CHECK(open("b.csv", "id,text\n1,one\n2,\"A table:\n| Input | Text |\n| 1 | 2 |\"\n3,three\n")->count() == 3);
  CHECK(open("c.csv", "Text\n\nprompt;completion\na;b\nc;d\n")->count() == 2);
  check_mentions(refusal("d.csv", "q,a\none,two\nPrompt,Completion\nthree,four\n"), {"row 3", "row 1", "data.columns"});
  options.columns = {{"prompt", "q"}, {"completion", "a"}};
  CHECK(open("d.csv", "q,a\none,two\nPrompt,Completion\nthree,four\n")->count() == 3);
}

TEST_CASE_METHOD(Reader, "a CSV line beyond the limit of a row is refused by its size") {
  check_mentions(refusal("a.csv", "text\n" + std::string(longest_piece + 1, 'a')), {"line 2", "64 MiB"});
}

TEST_CASE_METHOD(Reader, "the cache is its owner's alone, and drops what is left over or beyond its limit") {
  using std::filesystem::perms;
  const auto now = [] { return std::filesystem::file_time_type::clock::now(); };
  open("old.txt", "the first of two texts");
  const auto between = now();
  const auto held = open("new.txt", "the second, which is in use");
  CHECK((status(options.cache).permissions() & (perms::group_all | perms::others_all)) == perms::none);
  for (const Path& file : std::filesystem::directory_iterator(options.cache))
    CHECK((status(file).permissions() & (perms::group_all | perms::others_all)) == perms::none);

  const Path left_over = options.cache / (std::string(32, 'a') + ".tokens.0123abcd.partial");
  for (const Path& path : {left_over, options.cache / "notes.tokens"}) write_file(path, "half");
  trim_cache(options.cache, 1 << 20, between);
  CHECK(!exists(left_over));
  CHECK(inspect_cache(options.cache).tokenised_files == 2);
  trim_cache(options.cache, 0, between);
  CHECK(inspect_cache(options.cache).tokenised_files == 1);
  trim_cache(options.cache, 0, now() + std::chrono::days(31));
  clear_cache(options.cache);
  CHECK(inspect_cache(options.cache).tokenised_files == 1);
  CHECK(exists(options.cache / "notes.tokens"));
}

}  // namespace shardwise
