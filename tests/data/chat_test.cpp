// tests/fixtures/make_text_fixtures.py made the expected ids and masks, with transformers.
#include "data/reader.h"
#include "data/rows/encoder.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

Json expected_chats() { return read_json_object(fixtures() / "text/expected.json"); }

Tokenizer with_template(const std::string& kind, const Json& chat_template = {}) {
  Json config = read_json_object(fixtures() / "text" / kind / "tokenizer_config.json");
  config["chat_template"] = chat_template;
  return {read_json_object(fixtures() / "text" / kind / "tokenizer.json"), config, std::nullopt, "tokenizer.json"};
}

LabelledIds encode_row(const ChatTemplate& chat, const OrderedJson& row) {
  EncoderState state;
  return RowEncoder{
      .format = RowFormat::messages, .vocabulary = INT32_MAX, .rules = {.roles = {{"judge", "judge"}}}, .chat = &chat}
      .encode(row, state)
      .at(0);
}

LabelledIds encode_turns(const ChatTemplate& chat, const Json& turns) {
  return encode_row(chat, {{"messages", turns}});
}

constexpr const char* exchanges =
    R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},
                                                   {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]})";
constexpr const char* chatml_turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>";

}  // namespace

TEST_CASE("conversations have the ids of apply_chat_template") {
  const Json all = expected_chats();
  for (const Json& entry : all.at("templates")) {
    INFO(entry.at("name"));
    const ChatTemplate chat(with_template(entry.at("tokenizer"), entry.at("source")), {});
    for (size_t index = 0; index < all["chats"].size(); ++index)
      CHECK(encode_turns(chat, all["chats"][index]).ids == entry["ids"][index].get<Ids>());
    CHECK(chat.prompt("Hi") == entry["prompt"].get<Ids>());
  }
}

TEST_CASE("with tools and reasoning and parts, a template's marks give transformers' ids and mask") {
  const Json marked = expected_chats().at("marked");
  const ChatTemplate chat(with_template("qwen", marked.at("source")), {});
  for (const Json& entry : marked.at("rows")) {
    INFO(entry.at("row"));
    const LabelledIds row = encode_row(chat, OrderedJson::parse(entry.at("row").get<std::string>()));
    CHECK(row.ids == entry.at("ids").get<Ids>());
    Ids mask;
    for (const int32_t label : row.labels) mask.push_back(label == no_target ? 0 : 1);
    CHECK(mask == entry.at("mask").get<Ids>());
  }
}

TEST_CASE("only the assistant's turns and their end tokens are targets") {
  const auto targets = [&](const Tokenizer& tokenizer, const char* name) {
    LabelledIds row = encode_row(ChatTemplate(tokenizer, {name}), OrderedJson::parse(exchanges));
    std::erase(row.labels, no_target);
    return tokenizer.decode(row.labels);
  };
  CHECK(targets(with_template("qwen"), "chatml") == "b<|im_end|>d<|im_end|>");
  CHECK(targets(with_template("llama3"), "llama3") == "b<|eot_id|>d<|eot_id|>");
  CHECK(targets(with_template("gpt2"), "chatml") == "b<|endoftext|>d<|endoftext|>");
  CHECK(targets(Tokenizer(256), "llama3") == "b<|endoftext|>d<|endoftext|>");
  const char* mistral =
      "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + "
      "m.content + eos_token }}{% endfor %}";
  CHECK(targets(with_template("mistral", mistral), "") == "b</s> d</s>");
}

TEST_CASE_METHOD(Reader, "the targets are found in a template that rewrites earlier turns") {
  use_template(
      "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '(now) ' if loop.last and m.role != 'user' }}{{ m.content "
      "}}<|im_end|>{% endfor %}"
      "{{ '<|im_start|>assistant\n' if add_generation_prompt }}");
  check_mentions(shown("a.jsonl", exchanges),
                 {"assistant\n[b<|im_end|>]<|im_start|>user\nc", "assistant\n[(now) d<|im_end|>]"});
}

TEST_CASE_METHOD(Reader, "the targets are found in a template that loops over numbers") {
  use_template(fmt::format("{{% for at in range(messages | length) %}}{{% set m = messages[at] %}}{}{{% endfor %}}",
                           chatml_turn));
  check_mentions(shown("a.jsonl", exchanges),
                 {"assistant\n[b<|im_end|>]<|im_start|>user\nc", "assistant\n[d<|im_end|>]"});
}

TEST_CASE_METHOD(Reader, "where nothing closes an answer, the next turn's marker does") {
  use_template("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}");
  check_mentions(shown("a.jsonl", exchanges), {"assistant\n[b<|im_start|>]user\nc", "assistant\n[d]"});
  CHECK(!options.chat().end_token());
}

TEST_CASE_METHOD(Reader, "a template decides on reasoning, whatever its line ends are") {
  const std::string rows =
      R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "reasoning_content": "x"},
                                            {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]})";
  for (const char* end : {"\n", "\r\n"}) {
    use_template(
        fmt::format("<|im_start|>system{0}s<|im_end|>{{% for m in messages %}}{0}<|im_start|>{{{{ m.role }}}}{0}"
                    "{{{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}}}{{{{ m.content "
                    "}}}}<|im_end|>{{% endfor %}}",
                    end));
    check_mentions(shown("a.jsonl", rows), {"system\ns<|im_end|><|im_start|>user", "\n[<think>x</think>b<|im_end|>]",
                                            "assistant\n[d<|im_end|>]"});
  }
}

TEST_CASE_METHOD(Reader, "ShareGPT's calls and calls without text become tool calls") {
  use_template(
      "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
      "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor "
      "%}<|im_end|>{% endfor %}");
  const std::string expected =
      "[{\"name\": \"f\"}]<|im_start|>user\na<|im_end|><|im_start|>assistant\n[f{\"x\": "
      "1}<|im_end|>]<|im_start|>tool\n2";
  CHECK(shown("a.jsonl", R"({"tools": "[{\"name\": \"f\"}]", "conversations": [{"from": "human", "value": "a"},
      {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"}, {"from": "observation", "value": "2"}]})") ==
        expected);
  const auto with_arguments = [](const char* arguments) {
    return fmt::format(R"({{"tools": [{{"name": "f"}}], "messages": [{{"role": " User ", "content": "a"}},
        {{"role": "Assistant", "content": null, "tool_calls": [{{"function": {{"name": "f", "arguments": {}}}}}]}}, {{"role": "tool", "content": "2"}}]}})",
                       arguments);
  };
  CHECK(shown("a.jsonl", with_arguments(R"({"x": 1})")) == expected);
  CHECK(shown("a.jsonl", with_arguments(R"("{\"x\": 1}")")) == expected);
}

TEST_CASE("chatml is the model's own template where that is ChatML, unless the run began with the plain one") {
  const std::string own = expected_chats()["templates"][0]["source"];
  const std::string plain = ChatTemplate(with_template("smol"), {"chatml"}).sources().at("default");
  CHECK(ChatTemplate(with_template("smol", own), {"chatml"}).prompt("Hi") ==
        expected_chats()["templates"][0]["prompt"].get<Ids>());
  CHECK(ChatTemplate(with_template("smol", own), {.name = "chatml", .earlier_source = plain}).sources().at("default") ==
        plain);
  for (const char* other : {"{% for m in messages %}{{ m.content }}{% endfor %}", "{% broken"})
    CHECK(ChatTemplate(with_template("smol", other), {"chatml"}).sources().at("default") == plain);
}

TEST_CASE_METHOD(Reader, "a template that cannot be used is refused with the cause") {
  const auto cause = [&](const std::string& source) {
    return refusal_of([&] {
      use_template(source);
      open("a.jsonl", exchanges);
    });
  };
  check_mentions(refusal_of([] { ChatTemplate(with_template("qwen"), {}); }),
                 {"has none", "chatml, llama3 or the path"});
  check_mentions(refusal_of([] { ChatTemplate(with_template("qwen"), {"chatlm"}); }), {"no such file"});
  check_mentions(cause("a\n{% if %}"), {"not valid in line 2"});
  check_mentions(cause("{{ messages.append(1) }}"), {"SecurityError"});
  check_mentions(cause(std::string((1 << 20) + 1, ' ')), {"1.0 MiB"});
  check_mentions(cause("{% for i in range(99999) %}{{ ' ' * 99999 }}{% endfor %}"), {"128 Mi"});
  check_mentions(cause("{{ messages | reverse | map(attribute='content') | join }}"),
                 {"cannot be told", "{% generation %}"});
  check_mentions(cause(fmt::format(
                     "{{{{ raise_exception('Too long') if messages[2:] }}}}{{% for m in messages %}}{}{{% endfor %}}",
                     chatml_turn)),
                 {"a.jsonl: line 1", "Too long"});
}

}  // namespace shardwise
