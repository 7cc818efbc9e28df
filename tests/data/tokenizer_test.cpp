// tests/fixtures/make_text_fixtures.py made the expected ids, with the tokenizers library and transformers.
#include <random>

#include "data/files/text_file.h"
#include "data/tokenizer/chat.h"
#include "runtime/kernels.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

Json expected() { return read_json_object(fixtures() / "text/expected.json"); }
Json description_of(const std::string& kind) { return read_json_object(fixtures() / "text" / kind / "tokenizer.json"); }

Tokenizer tokenizer_of(const std::string& kind, const Json& chat_template = {}) {
  Json settings = read_json_object(fixtures() / "text" / kind / "tokenizer_config.json");
  settings["chat_template"] = chat_template;
  return {description_of(kind), settings, std::nullopt, "tokenizer.json"};
}

Ids encoded(const Tokenizer& tokenizer, std::string_view text) {
  Ids ids;
  PieceCache cache;
  tokenizer.encode_start(text, ids, cache);
  return ids;
}

LabelledIds encoded(const ChatTemplate& chat, const Json& turns) {
  std::vector<Message> messages;
  for (const Json& turn : turns)
    messages.push_back({turn.at("role"), turn.at("content"), turn.at("role") == "assistant"});
  PieceCache cache;
  return chat.encode(messages, cache);
}

std::string targets_of(const Tokenizer& tokenizer, LabelledIds row) {
  std::erase(row.labels, no_target);
  return tokenizer.decode(row.labels);
}

}  // namespace

TEST_CASE("ids are those of the tokenizers library") {
  const Json all = expected();
  for (const auto& entry : all.at("ids").items()) {
    const Tokenizer tokenizer = Tokenizer::open(fixtures() / "text" / entry.key(), std::nullopt);
    for (size_t index = 0; index < entry.value().size(); ++index) {
      CAPTURE(entry.key(), index);
      CHECK(encoded(tokenizer, all["texts"][index].get<std::string>()) == entry.value()[index].get<Ids>());
    }
  }
  const Tokenizer gpt2 = tokenizer_of("gpt2");
  CHECK(gpt2.decode(all["ids"]["gpt2"][2].get<Ids>()) == all["texts"][2].get<std::string>());
}

TEST_CASE("the start token appears once") {
  const Tokenizer llama = tokenizer_of("llama3");
  CHECK(encoded(llama, "<|begin_of_text|>The") == encoded(llama, "The"));
  CHECK(encoded(llama, "The").front() == llama.id_of("<|begin_of_text|>"));
}

TEST_CASE("a text gives the same ids wherever it is cut") {
  const std::vector<std::string> atoms{" ", " ", "\n",    "\r\n", "\t",     "a",      "The", "'s",
                                       "1", ".", "<sep>", "é",    "\u0301", "\u00a0", "你"};
  std::mt19937 random(5);
  for (const char* kind : {"gpt2", "smol", "llama3", "qwen"}) {
    const Tokenizer tokenizer = tokenizer_of(kind);
    int cuts = 0;
    for (int trial = 0; trial < 8; ++trial) {
      std::string text;
      while (text.size() < 900) text += atoms[random() % atoms.size()];
      const Ids whole = encoded(tokenizer, text);
      PieceCache cache;
      for (size_t at = 0; at < text.size(); ++at) {
        if (!tokenizer.can_cut(text, at)) continue;
        Ids apart = encoded(tokenizer, text.substr(0, at));
        tokenizer.encode(text.substr(at), apart, cache);
        REQUIRE(apart == whole);
        ++cuts;
      }
    }
    CHECK(cuts > 400);
  }
}

TEST_CASE("a word of a million letters is encoded") {
  const Tokenizer tokenizer = tokenizer_of("llama3");
  for (const char letter : {'a', ' '}) {
    const std::string text(1'000'000, letter);
    CHECK((tokenizer.decode(encoded(tokenizer, text)) == "<|begin_of_text|>" + text));
  }
}

TEST_CASE("another kind of tokenizer is refused with the way round") {
  const auto check = [](const char* pointer, const Json& value, const std::string& cause) {
    Json description = description_of("gpt2");
    description[Json::json_pointer(pointer)] = value;
    check_mentions(refusal_of([&] { Tokenizer(description, Json::object(), {}, "x/tokenizer.json"); }),
                   {"x/tokenizer.json", cause, "input_ids"});
  };
  check("/model/type", "Unigram", "Unigram");
  check("/model/byte_fallback", true, "byte_fallback");
  check("/model/dropout", 0.1, "dropout");
  check("/model/merges/0", "no such", "lacks");
  check("/model/vocab/a", 1e12, "id");
  check("/pre_tokenizer", {{"type", "Metaspace"}}, "Metaspace");
  check("/pre_tokenizer", nullptr, "no ByteLevel");
  check("/normalizer", {{"type", "Lowercase"}}, "Lowercase");
  check("/model", 5, "damaged");
}

TEST_CASE("conversations have the ids of apply_chat_template") {
  const Json all = expected();
  for (const Json& entry : all.at("templates")) {
    INFO(entry.at("name"));
    const Tokenizer tokenizer = tokenizer_of(entry.at("tokenizer"), entry.at("source"));
    const ChatTemplate chat(tokenizer, "", "today");
    for (size_t index = 0; index < all["chats"].size(); ++index) {
      const Ids ids = encoded(chat, all["chats"][index]).ids;
      CHECK(tokenizer.decode(ids) == tokenizer.decode(entry["ids"][index].get<Ids>()));
      CHECK(ids == entry["ids"][index].get<Ids>());
    }
    CHECK(chat.prompt({{"user", "Hi"}}) == entry["prompt"].get<Ids>());
  }
}

TEST_CASE("only the assistant's turns and their end tokens are targets") {
  const Json turns = Json::parse(R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},
                                     {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}])");
  const auto targets = [&](const Tokenizer& tokenizer, const char* name) {
    return targets_of(tokenizer, encoded(ChatTemplate(tokenizer, name, ""), turns));
  };
  CHECK(targets(tokenizer_of("qwen"), "chatml") == "b<|im_end|>d<|im_end|>");
  CHECK(targets(tokenizer_of("llama3"), "llama3") == "b<|eot_id|>d<|eot_id|>");
  CHECK(targets(tokenizer_of("gpt2"), "chatml") == "b<|endoftext|>d<|endoftext|>");
  CHECK(targets(Tokenizer(256), "llama3") == "b<|endoftext|>d<|endoftext|>");
}

TEST_CASE("a plain template is read back as it was written") {
  const Json turns = expected()["chats"][1];
  for (const char* kind : {"gpt2", "llama3", "qwen"}) {
    for (const char* name : {"chatml", "llama3"}) {
      CAPTURE(kind, name);
      const Tokenizer bare = tokenizer_of(kind);
      const ChatTemplate plain(bare, name, "");
      const Tokenizer saved = tokenizer_of(kind, plain.source());
      CHECK(encoded(ChatTemplate(saved, "", ""), turns).ids == encoded(plain, turns).ids);
    }
  }
}

TEST_CASE("a template that is not understood is refused") {
  const auto refusal = [](const Json& source) {
    return refusal_of([&] { ChatTemplate(tokenizer_of("qwen", source), "", ""); });
  };
  check_mentions(refusal(nullptr), {"has none", "chatml or llama3"});
  check_mentions(refusal("[INST] {{ x }} [/INST]"), {"neither"});
  check_mentions(refusal("<|im_start|>{{ role }}<|im_sep|>{{ x }}<|im_end|>"), {"neither"});
}

}  // namespace shardwise
