// `shardwise generate`: continues a text on the CPU. Standard output gets the text alone: the prompt with its
// continuation, with --chat the answer, or with --conversations a JSON line for each answer.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "data/chat/template.h"
#include "data/files/text_file.h"
#include "data/rows/conversation.h"
#include "data/tokenizer/tokenizer_config.h"
#include "data/tokenizer/unicode.h"
#include "launch/commands/commands.h"
#include "launch/inputs/earlier_run.h"
#include "launch/inputs/open_model.h"
#include "models/generator.h"
#include "models/hf/text_files.h"
#include "runtime/cpu/host_limits.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

void note(const std::string& text) { std::fputs(fmt::format("note: {}\n", text).c_str(), stderr); }

// Prints whole characters as they come. A model's control characters must not steer the terminal.
class Printer {
 public:
  void add(const std::string& bytes) {
    constexpr size_t longest_character = 4;
    waiting_ += bytes;
    print(waiting_.size() - valid_utf8(waiting_) < longest_character ? valid_utf8(waiting_) : waiting_.size());
  }
  void finish() {
    waiting_ += '\n';
    print(waiting_.size());
  }

 private:
  void print(size_t count) {
    std::string text = repaired_utf8(waiting_.substr(0, count));
    waiting_.erase(0, count);
    if (on_terminal_) text = printable(text);
    if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
      throw std::runtime_error("standard output cannot be written.");
    }
  }

  std::string waiting_;
  bool on_terminal_ = terminal_width().has_value();
};

struct Prompt {
  std::string place{};  // for messages
  Ids ids{};
  OrderedJson line{};  // of a conversation: what is printed beside its answer
};

Ids encode_text(const std::string& text, const Tokenizer& tokenizer) {
  Ids ids;
  WordCache cache;
  tokenizer.encode_start(text, ids, cache);
  // Between documents stands the end token, so after it one starts.
  if (const auto end = tokenizer.end_token(); ids.empty() && end) ids.push_back(*end);
  if (ids.empty()) refuse("--prompt is empty, and this model has no token to start a text with.");
  return ids;
}

// A last turn of the assistant is what the model should say, so it is left out of the prompt.
Prompt read_conversation_prompt(OrderedJson object, int64_t number, const ChatTemplate& chat) {
  const RowRules rules;
  Fields row(std::move(object), rules.passed_over);
  Conversation conversation;
  if (row.peek("prompt") != nullptr && row.peek("prompt")->is_array() && !row.is_set("completion")) {
    conversation = join_turns(row, row.take_list("prompt", "messages"), "", OrderedJson::array(), rules);
  } else {
    const RowFormat format = format_of(row, std::nullopt, RowTask::tokens);
    if (!is_conversation(format)) refuse("is a row of {}, and no conversation.", name_of(format));
    conversation = read_conversation(row, format, rules);
  }
  Prompt prompt{.line = {{"row", number}, {"answer", nullptr}}};
  if (conversation.messages.size() > 1 && conversation.messages.back()["role"] == "assistant") {
    prompt.line["expected"] = conversation.messages.back();
    conversation.messages.erase(conversation.messages.size() - 1);
    conversation.targets.pop_back();
  }
  WordCache cache;
  DataNotes unheard;
  prompt.ids = chat.prompt(conversation, cache, unheard);
  return prompt;
}

std::vector<Prompt> read_conversation_prompts(const Path& path, const ChatTemplate& chat) {
  std::vector<Prompt> prompts;
  Records records({path, TextFile(path).open()});
  while (const std::optional<Piece> record = records.next()) {
    const std::string place = fmt::format("{} {}", records.place(), record->line);
    OrderedJson object = parse_ordered_json(record->text, place);
    try {
      prompts.push_back(read_conversation_prompt(std::move(object), std::ssize(prompts) + 1, chat));
    } catch (const InputError& error) {
      refuse("{}: {}", place, error.what());
    }
    prompts.back().place = place;
  }
  if (prompts.empty()) refuse("{}: has no rows.", path.string());
  return prompts;
}

// A chat adds the token that ends its turn to `stops`.
std::vector<Prompt> read_prompts(const GenerateOptions& request, const Tokenizer& tokenizer, Ids& stops) {
  if (!tokenizer.is_bytes() && valid_utf8(request.prompt) != request.prompt.size())
    refuse("--prompt is not valid UTF-8.");
  if (!request.chat && request.conversations.empty()) return {{"--prompt", encode_text(request.prompt, tokenizer)}};
  if (!chat_templates_in(tokenizer.config()).contains("default")) {
    refuse("{} needs a chat template, and {} has none. {}", request.chat ? "--chat" : "--conversations", request.model,
           request.chat ? "Leave --chat out." : "Use --prompt.");
  }
  const ChatTemplate chat(tokenizer, {.today = todays_date()});
  if (const std::optional<int32_t> end = chat.end_token()) stops.push_back(*end);
  if (!request.conversations.empty()) return read_conversation_prompts(request.conversations, chat);
  return {{"--prompt", chat.prompt(repaired_utf8(request.prompt),
                                   request.system ? std::optional(repaired_utf8(*request.system)) : std::nullopt)}};
}

// A run's folder stands for its final/, or else for its newest checkpoint.
Path model_in(const Path& folder) {
  if (!exists(folder / resolved_config_name) || exists(folder / "config.json")) return folder;
  if (exists(folder / "final")) return folder / "final";
  const std::vector<int64_t> steps = checkpoint_steps(folder);
  if (steps.empty()) refuse("--model {} is a run that has saved nothing yet.", folder.string());
  note(fmt::format("the run has not finished, so this is its checkpoint of step {}.", steps.back()));
  return checkpoint_path(folder, steps.back());
}

Ids stop_tokens(const ModelSource& source) {
  for (const std::optional<Path>& folder : {source.trained, source.base}) {
    if (!folder) continue;
    if (Ids stops = end_tokens_in(*folder / generation_config_name); !stops.empty()) return stops;
  }
  return end_tokens_in(source.config.value_or(""));
}

// fp32 where that takes half of the free memory at most.
DType generating_type(const Model& model, DType stored) {
  const std::optional<FreeMemory> free = free_memory();
  if (!free || model.parameter_count() * size_of(DType::fp32) < free->bytes / 2) return DType::fp32;
  if (model.parameter_count() * size_of(stored) > free->bytes) {
    refuse("the model's weights need {}, but {} is free.", format_bytes(model.parameter_count() * size_of(stored)),
           format_bytes(free->bytes));
  }
  if (stored != DType::fp32) note(fmt::format("computing in {}, to save memory.", name_of(stored)));
  return stored;
}

void check_prompt_fits(const Prompt& prompt, const ModelDescription& model) {
  if (const int32_t id = std::ranges::max(prompt.ids); id >= model.vocabulary)
    refuse("{} has the id {}, but the model's vocabulary has only {} entries.", prompt.place, id, model.vocabulary);
  if (std::ssize(prompt.ids) > model.context)
    refuse("{} has {} tokens, but the model's context is {}.", prompt.place, prompt.ids.size(), model.context);
}

struct AnswerWriter {
  void answer(const Prompt& prompt) {
    const bool continues = !request.chat && request.conversations.empty();
    if (continues) printer.add(request.prompt);
    generator.restart();
    std::mt19937_64 random(request.seed);
    const int64_t room = context + 1 - std::ssize(prompt.ids);
    const int64_t most = std::min(room, request.max_new_tokens);
    std::string whole;
    int64_t made = 0;
    for (Ids next = prompt.ids; made < most; ++made) {
      const auto& logits = generator.feed(next);
      if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); }))
        throw std::runtime_error("the model's logits are not finite. Its training has probably diverged.");
      next = {choose_token(logits, sampling, random)};
      if (std::ranges::count(stops, next.front()) > 0) break;
      const bool starts = made == 0 && (!continues || request.prompt.empty());
      const std::string text = tokenizer.decode(next, starts ? TextPlace::start : TextPlace::inside);
      whole += text;
      if (prompt.line.is_null()) printer.add(text);
    }
    if (OrderedJson line = prompt.line; !line.is_null()) {
      line["answer"] = whole;
      line["is_cut"] = made == most;
      printer.add(json_text(line));
    }
    printer.finish();
    if (made == room && room < request.max_new_tokens)
      note(fmt::format("stopped at the end of the model's context of {} tokens.", context));
  }

  const GenerateOptions& request;
  const Sampling& sampling;
  const Tokenizer& tokenizer;
  const Ids& stops;
  int64_t context;
  Generator& generator;
  Printer printer{};
};

}  // namespace

void generate_command(const GenerateOptions& request, int cores) {
  const bool narrows = request.top_k > 0 || request.top_p < 1;
  const Sampling sampling{request.temperature.value_or(narrows ? 1 : 0), request.top_k, request.top_p};
  if (std::isnan(sampling.temperature)) refuse("--temperature is not a number.");
  if (std::isnan(sampling.top_p)) refuse("--top-p is not a number.");
  SavedModelOptions saved = request.saved;
  saved.is_built_in = true;
  const OpenModel model =
      open_saved_model(model_in(require_model_folder("--model", request.model, Needs::weights)), "--model", saved, {});
  for (const std::string& warning : model.warnings) note(warning);
  const ModelDescription& description = model.description;
  if (description.finds_answers())
    refuse("--model {} finds answers and writes no text. Use `shardwise eval`.", request.model);
  if (description.has_scores())
    refuse("--model {} scores rows and writes no text. Use `shardwise eval`.", request.model);
  const Tokenizer tokenizer = Tokenizer::open(description.folder.value_or(""), description.end_token);
  Ids stops = stop_tokens(model.source);
  const std::vector<Prompt> prompts = read_prompts(request, tokenizer, stops);
  for (const Prompt& prompt : prompts) check_prompt_fits(prompt, description);

  // An adapter is merged into the weights as they are read, so it costs a token nothing.
  const Model merged = model.merged_model();
  const DType stored = model.base ? model.base->type() : declared_type(model.source.config.value_or(""));
  Generator generator(merged, by_parameter(merged.parameters, model.merged_tensors(/*seed=*/0)),
                      generating_type(merged, stored), description.vocabulary, cores);
  AnswerWriter writer{request, sampling, tokenizer, stops, description.context, generator};
  for (const Prompt& prompt : prompts) writer.answer(prompt);
}

}  // namespace shardwise
