// tests/fixtures/make_text_fixtures.py made the expected ids, with the tokenizers library and transformers.
#include <random>

#include "data/tokenizer/tokenizer.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

Json expected() { return read_json_object(fixtures() / "text/expected.json"); }
Json description_of(const std::string& kind) { return read_json_object(fixtures() / "text" / kind / "tokenizer.json"); }

Tokenizer tokenizer_of(const std::string& kind) { return Tokenizer::open(fixtures() / "text" / kind, std::nullopt); }

Ids encoded(const Tokenizer& tokenizer, std::string_view text) {
  Ids ids;
  WordCache cache;
  tokenizer.encode_start(text, ids, cache);
  return ids;
}

}  // namespace

TEST_CASE("ids and their texts are those of the tokenizers library") {
  const Json all = expected();
  for (const auto& entry : all.at("ids").items()) {
    const Tokenizer tokenizer = Tokenizer::open(fixtures() / "text" / entry.key(), std::nullopt);
    for (size_t index = 0; index < entry.value().size(); ++index) {
      CAPTURE(entry.key(), index);
      CHECK(encoded(tokenizer, all["texts"][index].get<std::string>()) == entry.value()[index].get<Ids>());
      // The library's byte-level decoder garbles the é of an added token.
      const std::string decoded = all["decoded"][entry.key()][index];
      if (decoded.find("\ufffd!") == std::string::npos)
        CHECK(tokenizer.decode(entry.value()[index].get<Ids>()) == decoded);
    }
  }
}

TEST_CASE("the start token appears once") {
  const Tokenizer llama = tokenizer_of("llama3");
  CHECK(encoded(llama, "<|begin_of_text|>The") == encoded(llama, "The"));
  CHECK(encoded(llama, "The").front() == llama.added("<|begin_of_text|>")->id);
}

TEST_CASE("a text gives the same ids wherever it is cut") {
  const std::vector<std::string> atoms{" ", " ", "\n",    "\r\n", "\t",     "a",      "The", "'s",
                                       "1", ".", "<sep>", "é",    "\u0301", "\u00a0", "你"};
  std::mt19937 random(5);
  for (const char* kind : {"gpt2", "smol", "llama3", "qwen", "llama2", "mistral", "t5", "bert"}) {
    INFO(kind);
    const Tokenizer tokenizer = tokenizer_of(kind);
    int cuts = 0;
    for (int trial = 0; trial < 8; ++trial) {
      std::string text;
      while (text.size() < 900) text += atoms[random() % atoms.size()];
      const Ids whole = encoded(tokenizer, text);
      WordCache cache;
      for (size_t at = 0; at < text.size(); ++at) {
        if (!tokenizer.can_cut(text, at)) continue;
        Ids apart = encoded(tokenizer, text.substr(0, at));
        tokenizer.encode(text.substr(at), apart, cache, TextPlace::continued);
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

TEST_CASE("every way to split a text gives the ids of the tokenizers library") {
  const Json all = expected();
  for (const Json& variant : all.at("variants")) {
    INFO(variant.at("pre_tokenizer"));
    Json description = description_of("gpt2");
    description["pre_tokenizer"] = variant.at("pre_tokenizer");
    CHECK(encoded(Tokenizer(description, Json::object(), {}, ""),
                  all["texts"][0].get<std::string>() + all["texts"][1].get<std::string>()) ==
          variant.at("ids").get<Ids>());
  }
}

TEST_CASE("Unigram breaks a tie as the tokenizers library does, which gave these ids") {
  const Json description = parse_own_json(R"({"model": {"type": "Unigram", "vocab": [
      ["_", -2.0122928619384766], ["-", -5.129043102264404], ["---", -12.130167007446289]]}})");
  CHECK(encoded(Tokenizer(description, Json::object(), {}, ""), "_-------") == Ids{0, 2, 2, 1});
}

TEST_CASE("a token that only the files beside tokenizer.json name is added, with the next free id") {
  const auto [name, content] = GENERATE(table<std::string, std::string>(
      {{"tokenizer_config.json", R"({"added_tokens_decoder": {"424": {"content": "<note>", "special": false}}})"},
       {"tokenizer_config.json", R"({"additional_special_tokens": ["<note>"]})"},
       {"special_tokens_map.json", R"({"pad_token": {"content": "<note>"}})"}}));
  const Scratch scratch;
  const Path folder = scratch.copy(fixtures() / "text/gpt2", "gpt2");
  scratch.write("gpt2/" + name, content);
  CHECK(encoded(Tokenizer::open(folder, std::nullopt), "<note>") == Ids{424});
}

TEST_CASE("a tokenizer that cannot be run is refused with the way round") {
  const auto check = [](const char* pointer, const Json& value, const std::string& cause) {
    Json description = description_of("gpt2");
    description[Json::json_pointer(pointer)] = value;
    check_mentions(refusal_of([&] { Tokenizer(description, Json::object(), {}, "x/tokenizer.json"); }),
                   {"x/tokenizer.json", cause, "input_ids"});
  };
  check("/model/type", "Morfessor", "Morfessor");
  check("/model/dropout", 0.1, "dropout");
  check("/model/merges/0", "no such", "lacks");
  check("/model/vocab/a", 1e12, "id");
  check("/pre_tokenizer", {{"type", "UnicodeScripts"}}, "UnicodeScripts");
  check("/normalizer", {{"type", "Rot13"}}, "Rot13");
  check("/model", 5, "damaged");
}

}  // namespace shardwise
