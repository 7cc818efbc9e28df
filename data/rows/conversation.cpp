#include "data/rows/conversation.h"

#include <algorithm>
#include <map>

#include "data/tokenizer/unicode.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

bool is_empty_string(const OrderedJson& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

// Tables keep tools and their calls as JSON within a string, since their shapes vary from row to row.
OrderedJson unpacked(OrderedJson value, const std::string& name) {
  return value.is_string() ? parse_ordered_json(value.get_ref<const std::string&>(), name) : std::move(value);
}

// transformers' name for a role. One that data.roles gives may be any that the template knows.
std::string usual_role(const std::string& role, const std::string& within, const RowRules& rules) {
  if (const auto stated = rules.roles.find(role); stated != rules.roles.end()) return stated->second;
  static const std::map<std::string, std::string> others{{"human", "user"},
                                                         {"gpt", "assistant"},
                                                         {"chatgpt", "assistant"},
                                                         {"model", "assistant"},
                                                         {"observation", "tool"}};
  constexpr std::array usual{"system", "developer", "user",     "assistant",
                             "tool",   "ipython",   "function", "function_call"};
  std::string folded = lowercase(std::string(without_trailing_space(without_leading_space(role))));
  if (others.contains(folded)) return others.at(folded);
  if (std::ranges::count(usual, folded) > 0) return folded;
  refuse(
      "{0}role is {1}, which shardwise does not know, and only the assistant's turns are targets.\nSay in data.roles "
      "what it stands for: {{{1}: \"assistant\"}}, \"user\", or its own name to leave it to the template.",
      within, shown(role));
}

// The flags by which other trainers switch a turn's loss on or off.
bool take_is_target(Fields& turn, bool is_assistant) {
  for (const char* name : {"train_detail", "train_details"}) {
    if (turn.is_set(name)) turn.reject_unsupported(name, "a turn is a target as a whole or not at all.");
  }
  bool is_target = is_assistant;
  for (const std::string_view name :
       {"weight", "train", "training", "loss", "loss_mask", "loss_weight", "loss_scale", "mask", "masked"}) {
    const std::optional<bool> flag = turn.take_flag(name);
    if (!flag) continue;
    const bool trains = *flag != name.starts_with("mask");
    // Data sets give a user's turn the weight 1 without meaning anything by it.
    if (trains && !is_assistant && name != "weight") {
      refuse(
          "{} asks to train on a turn that is not the assistant's, which shardwise does not do.\nTo train without this "
          "field, list it in data.ignore_fields.",
          name);
    }
    is_target = is_target && trains;
  }
  return is_target;
}

// A text, or a list of {"type": "text", "text": ...}.
OrderedJson take_content(Fields& turn, const char* name) {
  const OrderedJson* content = turn.peek(name);
  if (content == nullptr || !content->is_array()) return turn.take_text(name);
  OrderedJson parts = OrderedJson::array();
  for (const OrderedJson& part : *content) {
    const OrderedJson text = part.is_object() && part.value("type", OrderedJson("text")) == "text"
                                 ? part.value("text", OrderedJson())
                                 : part;
    if (!text.is_string())
      turn.reject(name, fmt::format("shardwise trains on text alone, and {} is none.", shown(part)));
    parts.push_back({{"type", "text"}, {"text", text}});
  }
  turn.take(name);
  return parts;
}

// Gives calls the form that transformers documents, whichever they came in. OpenAI's API has the arguments as JSON
// within a string, and ShareGPT has only {"name": ..., "arguments": ...}, or a list of those.
OrderedJson as_tool_calls(OrderedJson given, const std::string& name) {
  OrderedJson calls = unpacked(std::move(given), name);
  if (!calls.is_array()) calls = OrderedJson::array({calls});
  for (OrderedJson& call : calls) {
    call = unpacked(std::move(call), name);
    if (!call.is_object()) refuse("{} has {}, but a call must be an object in braces.", name, shown(call));
    if (!call.contains("function")) {
      OrderedJson function = std::exchange(call, {{"type", "function"}});
      if (function.contains("id")) call["id"] = function["id"];
      for (const char* key : {"id", "type"}) function.erase(key);
      call["function"] = std::move(function);
    }
    OrderedJson& function = call["function"];
    if (!function.contains("name") || !function["name"].is_string()) refuse("{} has a call without a name.", name);
    if (!function.contains("arguments") && function.contains("parameters")) {
      function["arguments"] = OrderedJson(function["parameters"]);
      function.erase("parameters");
    }
    OrderedJson& arguments = function["arguments"];
    // Text that is no JSON, such as code for an interpreter, stays text.
    while (arguments.is_string() && is_json(arguments.get_ref<const std::string&>()))
      arguments = unpacked(arguments, name);
    if (arguments.is_null() || is_empty_string(arguments)) arguments = OrderedJson::object();
  }
  return calls;
}

void add_turn(Conversation& conversation, Fields turn, const std::string& within, bool may_be_target,
              const RowRules& rules) {
  turn.fold_case_unless_any_of({"role", "from"});
  const bool is_sharegpt = turn.peek("role") == nullptr && turn.peek("from") != nullptr;
  const char* content = is_sharegpt ? "value" : "content";
  OrderedJson message = {{"role", usual_role(turn.take_text(is_sharegpt ? "from" : "role"), within, rules)}};
  if (message["role"] == "function_call") {
    message = {{"role", "assistant"},
               {"content", ""},
               {"tool_calls", as_tool_calls(turn.take_text(content), within + content)}};
  } else if (turn.peek(content) != nullptr || !turn.is_set("tool_calls")) {
    message["content"] = take_content(turn, content);
  } else if (turn.rest().contains(content)) {
    message["content"] = nullptr;  // some templates know a call by this
  }
  if (turn.is_set("function_call")) turn.reject_unsupported("function_call", "a call must be written as tool_calls.");
  if (const bool calls = turn.is_set("tool_calls"); std::optional<OrderedJson> value = turn.take("tool_calls")) {
    if (calls) message["tool_calls"] = as_tool_calls(std::move(*value), within + "tool_calls");
  }
  conversation.targets.push_back(take_is_target(turn, message["role"] == "assistant") && may_be_target);
  for (const auto& [name, value] : turn.rest().items()) {
    if (!value.is_null() && !message.contains(name)) message[name] = value;
  }
  conversation.messages.push_back(std::move(message));
}

// Where data.ignore_fields takes a call away, no empty answer may be trained on in its place.
bool loses_its_only_content(OrderedJson& turn, const RowRules& rules) {
  if (!turn.is_object() || std::ranges::count(rules.passed_over, "tool_calls") == 0) return false;
  const OrderedJson content = turn.value("content", OrderedJson());
  if (turn.value("tool_calls", OrderedJson()).empty() || (!content.empty() && !is_empty_string(content))) return false;
  turn["content"] = "";
  return true;
}

void add_turns(Conversation& conversation, Fields& row, const char* name, bool may_be_targets, const RowRules& rules) {
  const OrderedJson* given = row.peek(name);
  OrderedJson turns = given != nullptr && given->is_string() && given->get_ref<const std::string&>().starts_with('[')
                          ? unpacked(row.take_text(name), name)
                          : row.take_list(name, "messages");
  if (turns.empty()) refuse("{} is empty, but it must be a list of messages.", name);
  int index = 0;
  for (OrderedJson& turn : turns) {
    const std::string within = fmt::format("{}[{}].", name, index++);
    const bool may_be_target = !loses_its_only_content(turn, rules) && may_be_targets;
    add_turn(conversation, Fields(std::move(turn), row.passed_over(), within), within, may_be_target, rules);
  }
}

void add_exchange(Conversation& conversation, const OrderedJson& question, const OrderedJson& answer) {
  conversation.messages.push_back({{"role", "user"}, {"content", question}});
  conversation.messages.push_back({{"role", "assistant"}, {"content", answer}});
  conversation.targets.insert(conversation.targets.end(), {false, true});
}

void add_alpaca(Conversation& conversation, Fields& row) {
  if (row.is_set("history")) {
    for (const OrderedJson& pair : row.take_list("history", "pairs of strings")) {
      if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string())
        refuse("history has {}, but it must be a list of pairs of strings.", shown(pair));
      add_exchange(conversation, pair[0], pair[1]);
    }
  }
  row.take("history");
  const std::string instruction = row.take_text("instruction");
  const std::string input = row.take_text_or_empty("input");
  add_exchange(conversation, instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input,
               row.take_text("output"));
}

void add_system_prompt(Conversation& conversation, const std::string& system) {
  if (system.empty()) return;
  if (conversation.messages.front()["role"] != "system") {
    conversation.messages.insert(conversation.messages.begin(), OrderedJson{{"role", "system"}, {"content", system}});
    conversation.targets.insert(conversation.targets.begin(), false);
  }
  if (conversation.messages.front()["content"] != system)
    refuse("has two different system prompts: the field, and its first turn.");
}

OrderedJson take_variables(Fields& row) {
  OrderedJson variables = OrderedJson::object();
  if (row.is_set("chat_template_kwargs")) {
    const Fields given(unpacked(*row.peek("chat_template_kwargs"), "chat_template_kwargs"), row.passed_over(),
                       "chat_template_kwargs.");
    for (const auto& [name, value] : given.rest().items()) {
      if (!value.is_null()) variables[name] = value;
    }
  }
  for (const char* name : {"tools", "documents"}) {
    if (!row.is_set(name)) continue;
    variables[name] = unpacked(*row.peek(name), name);
    if (!variables[name].is_array()) row.reject(name, "it must be a list.");
  }
  if (row.is_set("functions")) row.reject_unsupported("functions", "they must be written as tools.");
  for (const char* name : {"chat_template_kwargs", "tools", "documents"}) row.take(name);
  return variables;
}

}  // namespace

Conversation read_conversation(Fields& row, RowFormat format, const RowRules& rules) {
  Conversation conversation{.passed_over = rules.passed_over};
  if (format == RowFormat::alpaca) {
    add_alpaca(conversation, row);
  } else if (format == RowFormat::prompt_messages) {
    add_turns(conversation, row, "prompt", /*may_be_targets=*/!rules.completion_only_loss, rules);
    add_turns(conversation, row, "completion", /*may_be_targets=*/true, rules);
  } else {
    add_turns(conversation, row, format == RowFormat::sharegpt ? "conversations" : "messages", /*may_be_targets=*/true,
              rules);
  }
  add_system_prompt(conversation, row.take_text_or_empty("system"));
  conversation.variables = take_variables(row);
  return conversation;
}

Conversation join_turns(Fields& row, const OrderedJson& prompt, const char* name, const OrderedJson& turns,
                        const RowRules& rules) {
  Conversation conversation{.passed_over = rules.passed_over};
  Fields lists({{"prompt", prompt}, {name, turns}}, row.passed_over());
  if (!prompt.empty()) add_turns(conversation, lists, "prompt", /*may_be_targets=*/false, rules);
  if (!turns.empty()) add_turns(conversation, lists, name, /*may_be_targets=*/true, rules);
  add_system_prompt(conversation, row.take_text_or_empty("system"));
  conversation.variables = take_variables(row);
  return conversation;
}

}  // namespace shardwise
