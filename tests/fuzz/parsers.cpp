#include "fuzz/parsers.h"

#include <fstream>

#include "data/files/tokenize.h"
#include "data/open.h"
#include "data/tokenizer/tokenizer_config.h"
#include "launch/config/settings.h"
#include "launch/hardware/hardware_file.h"
#include "models/description.h"
#include "models/families/table.h"
#include "models/hf/bitsandbytes.h"
#include "models/hf/peft.h"
#include "runtime/error.h"
#include "runtime/io/safetensors.h"

namespace shardwise {
namespace {

using namespace std::string_literals;

constexpr int64_t vocabulary = 300;

Path put(const Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

constexpr const char* small_tokenizer = R"json({
  "added_tokens": [{"id": 6, "content": "<|im_end|>"}, {"id": 7, "content": "<|eot_id|>"},
                   {"id": 8, "content": "é!", "normalized": true, "lstrip": true, "rstrip": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
    {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "\\p{L}+|\\s+(?!\\S)"}},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true}]},
  "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}],
                     "special_tokens": {"s": {"ids": [7]}}},
  "model": {"type": "BPE", "ignore_merges": true, "unk_token": "a",
            "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3, "Ġab": 4, "bb": 5}, "merges": ["a b", ["Ġ", "ab"], "b b"]}})json";

Tokenizer tokenizer_with(const Json& settings) {
  return {parse_own_json(small_tokenizer), settings, 6, "tokenizer.json"};
}

void use(const Dataset& set) {
  set.check(set, 0, 1);
  for (int64_t index = 0; index < std::min<int64_t>(set.count(), 50); ++index) {
    const int64_t count = set.shape(index).tokens;
    Ids ids(count);
    Ids targets(count);
    set.read(index, {{{"input_ids", Tensor::dense(ids.data(), DType::int32, count, 1)},
                      {"targets", Tensor::dense(targets.data(), DType::int32, count, 1)}}});
    expect(std::ranges::all_of(ids, [](int32_t id) { return id >= 0 && id < vocabulary; }), "an id is out of range");
  }
}

void tokenize(const Path& path) {
  static const Tokenizer tokenizer = tokenizer_with(Json::object());
  const auto plain_chat = []() -> const ChatTemplate& {
    static const ChatTemplate chat(tokenizer, {"chatml"});
    return chat;
  };
  const DataOptions options{.vocabulary = vocabulary,
                            .tokenizer = []() -> const Tokenizer& { return tokenizer; },
                            .chat = plain_chat,
                            .cache = path.parent_path()};
  const Tokenization tokenization(path, options);
  tokenization.run([&](const LabelledIds& row) {
    expect(tokenization.is_stream() || row.ids.size() == row.labels.size(), "a row's labels do not fit its ids");
  });
}

void read_config(const std::string& bytes, const Path& scratch) {
  const Settings settings({put(scratch / "run.json", bytes)}, {});
}
void read_yaml_config(const std::string& bytes, const Path& scratch) {
  const Settings settings({put(scratch / "run.yaml", bytes)}, {});
}
void read_rows(const std::string& bytes, const Path& scratch) { tokenize(put(scratch / "rows.jsonl", bytes)); }
void read_text_file(const std::string& bytes, const Path& scratch) { tokenize(put(scratch / "text.txt", bytes)); }

void read_ids(const std::string& bytes, const Path& scratch) {
  use(*open_dataset({put(scratch / "ids.bin", bytes)}, {vocabulary, 2}));
}

void read_index(const std::string& bytes, const Path& scratch) {
  put(scratch / "set.idx", bytes);
  use(*open_dataset({put(scratch / "set.bin", "\1\0\2\0\3\0\4\0"s)}, {vocabulary, 2}));
}

void try_out(const Tokenizer& tokenizer) {
  constexpr std::string_view text = "ab abbb  12 e\u0301!\u00bd <|im_end|>\n";
  Ids ids;
  WordCache cache;
  tokenizer.encode_start(text, ids, cache);
  tokenizer.encode_and_locate(text, std::array<size_t, 3>{1, 8, text.size() - 3}, ids, cache);
  tokenizer.decode(ids);
  chat_templates_in(tokenizer.config());
}

void read_tokenizer(const std::string& bytes, const Path& /*scratch*/) {
  try_out({parse_json(bytes, "tokenizer.json"), Json::object(), std::nullopt, "tokenizer.json"});
}

void read_tokenizer_settings(const std::string& bytes, const Path& scratch) {
  try_out(tokenizer_with(read_json_object(put(scratch / "tokenizer_config.json", bytes))));
}

void read_weights(const std::string& bytes, const Path& scratch) {
  for (const auto& [name, tensor] : open_safetensors(put(scratch / "model.safetensors", bytes))) {
    std::vector<float> values(
        tensor.type && std::ranges::count(tensor.shape, 0) == 0 ? Parameter{.shape = tensor.shape}.elements() : 0);
    tensor.read(0, values);
  }
}

void read_figures(const std::string& bytes, const Path& scratch) {
  open_hardware(put(scratch / "hardware.json", bytes));
}

void read_model_config(const std::string& bytes, const Path& scratch) {
  put(scratch / "config.json", bytes);
  describe_model(scratch / "config.json", {});
}

void read_adapter(const std::string& bytes, const Path& scratch) {
  put(scratch / adapter_config_name, bytes);
  read_adapter_config(scratch);
}

void read_packed_weights(const std::string& bytes, const Path& scratch) {
  std::map<std::string, StoredTensor> stored = open_safetensors(put(scratch / "model.safetensors", bytes));
  const std::optional<StoredNf4> tensor = StoredNf4::take(stored, "w");
  if (!tensor) return;
  std::vector<float> values(tensor->shape()[0] * tensor->shape()[1]);
  tensor->read(0, values);
}

// One tensor of a folder with double quantisation, as a file of its own in which it is called w.
std::string packed_weight(const Path& fixtures) {
  const std::string name = "model.layers.0.self_attn.k_proj.weight";
  Json header;
  std::string data;
  for (const auto& [key, tensor] : open_safetensors(fixtures / "tuning/nf4_double/model.safetensors")) {
    if (!key.starts_with(name)) continue;
    header["w" + key.substr(name.size())] = {{"dtype", tensor.type_name},
                                             {"shape", tensor.shape},
                                             {"data_offsets", {data.size(), data.size() + tensor.bytes}}};
    data += tensor.file.read(tensor.offset, tensor.bytes);
  }
  const uint64_t size = json_text(header).size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + json_text(header) + data;
}

}  // namespace

std::vector<Parser> all_parsers(const Path& fixtures) {
  const auto fixture = [&](const char* name) { return read_file(fixtures / name, 1 << 20); };
  const std::string weights = R"({"a":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]}})";
  return {
      {"config",
       read_config,
       {fixture("tied/config.json"), "{ # a\n seed: 1\n 'fp16': {enabled: auto,}, /* b */ zero_optimization: true, }"}},
      {"YAML config",
       read_yaml_config,
       {"model: &m {n_layer: 2}\n_copy: {<<: *m}\nbf16: yes\nreport_to:\n- none\nchat_template: |\n  a\nseed: 1_0",
        "dataset_mixture:\n  datasets:\n    - {id: a/b, weight: .5}\n  seed: 0",
        "dataset_mixer: {a/b: 1.0}\ndataset_splits: [train, test]", "datasets: [{path: json, data_files: a}]"}},
      {"rows",
       read_rows,
       {R"({"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 0]})",
        R"({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0], "seq_lengths": [2, 1], "completion_mask": [0, 1, 1], "n": NaN})",
        R"({"tools": "[{}]", "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}]})",
        "{\"text\": \"ab \\\"b\"}\r\n\n{\"text\": \"\\ud83d\\ude00\"}",
        R"([{"prompt": "a}", "completion": "b"}, {"prompt": "", "completion": ""}])",
        R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 1}]})",
        R"({"system": "a", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]})",
        R"({"instruction": "a", "input": "b", "output": "ab", "history": [["a", "b"]]})"}},
      {"text", read_text_file, {"\xef\xbb\xbf ab é!\r\n12\r\n", "\xff\xfe\x61\0\x3d\xd8\0\xde\n\0"s}},
      {"ids", read_ids, {"\1\0\2\0\3\0\4\0"s, ("\x88\xd8\x34\x01\1\0\0\0\3"s.append(1015, '\0') + "\1\0\2\0\3\0"s)}},
      {"index",
       read_index,
       {"MMIDIDX\0\0\1\0\0\0\0\0\0\0\x08\1\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0\4\0\0\0"s.append(16, '\0') +
        "\1\0\0\0\0\0\0\0"s}},
      {"tokenizer",
       read_tokenizer,
       {small_tokenizer, fixture("text/bert/tokenizer.json"), fixture("text/t5/tokenizer.json"),
        fixture("text/llama2/tokenizer.json")}},
      {"tokenizer_config",
       read_tokenizer_settings,
       {R"({"eos_token": {"content": "b", "lstrip": true}, "additional_special_tokens": ["12"], "chat_template": [{"name": "default", "template": "a"}],
            "added_tokens_decoder": {"9": {"content": "bbb", "single_word": true}}})"}},
      {"hardware", read_figures, {fixture("../../configs/hardware/t4.json")}},
      {"weights",
       read_weights,
       {std::string(1, static_cast<char>(weights.size())).append(7, '\0') + weights + "12345678"}},
      {"adapter", read_adapter, {fixture("tuning/lora_qwen3/adapter/adapter_config.json")}},
      {"nf4", read_packed_weights, {packed_weight(fixtures)}},
      {"model",
       read_model_config,
       {fixture("llama/model/config.json"), fixture("qwen2/model/config.json"), fixture("tied/model/config.json")}}};
}

}  // namespace shardwise
