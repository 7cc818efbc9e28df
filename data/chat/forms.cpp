#include "data/chat/forms.h"

#include <algorithm>
#include <array>
#include <map>

#include "runtime/error.h"

namespace shardwise {
namespace {

// Tools and calls are written with the tags of Hermes and Qwen, which servers know as the `hermes` parser.
constexpr std::string_view chatml_body = R"jinja({{- @START@ }}
{%- set results = ['tool', 'ipython', 'function'] %}
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\n\n' }}{% endif %}
    {{- 'You can call these functions:\n<tools>' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- '\n</tools>\nTo call one, write its name and arguments as JSON between <tool_call> and </tool_call>.' }}
    {{- @CLOSING@ + '\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message['role'] in results %}
        {%- if loop.first or loop.previtem['role'] not in results %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>\n' + message['content'] + '\n</tool_response>' }}
        {%- if loop.last or loop.nextitem['role'] not in results %}{{ @CLOSING@ + '\n' }}{% endif %}
    {%- elif message['role'] == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}@MARK@
        {{- '' + (message['content'] or '') }}
        {%- for call in message['tool_calls'] or [] %}
            {{- '\n' if message['content'] or not loop.first else '' }}
            {{- '<tool_call>\n{"name": ' + call['function']['name'] | tojson }}
            {{- ', "arguments": ' + call['function']['arguments'] | tojson + '}\n</tool_call>' }}
        {%- endfor %}
        {{- @CLOSING@ }}@END_MARK@{{ '\n' }}
    {%- elif not (tools and loop.first and message['role'] == 'system') %}
        {{- '<|im_start|>' + message['role'] + '\n' + message['content'] + @CLOSING@ + '\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})jinja";

// Calls are Llama 3.1's JSON objects, and their results are turns of the role ipython.
constexpr std::string_view llama3_body = R"jinja({{- @START@ }}
{%- if tools %}
    {{- '<|start_header_id|>system<|end_header_id|>\n\n' }}
    {%- if messages[0]['role'] == 'system' %}{{ messages[0]['content'] | trim + '\n\n' }}{% endif %}
    {{- 'You can call these functions. To call one, answer with {"name": ..., "parameters": ...}.' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- @CLOSING@ }}
{%- endif %}
{%- for message in messages %}
    {%- if message['role'] == 'assistant' %}
        {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}@MARK@
        {{- ('' + (message['content'] or '')) | trim }}
        {%- for call in message['tool_calls'] or [] %}
            {{- '; ' if not loop.first else ('\n' if message['content'] else '') }}
            {{- '{"name": ' + call['function']['name'] | tojson }}
            {{- ', "parameters": ' + call['function']['arguments'] | tojson + '}' }}
        {%- endfor %}
        {{- @CLOSING@ }}@END_MARK@
    {%- elif not (tools and loop.first and message['role'] == 'system') %}
        {{- '<|start_header_id|>' + ('ipython' if message['role'] in ['tool', 'function'] else message['role']) }}
        {{- '<|end_header_id|>\n\n' + ('' + message['content']) | trim + @CLOSING@ }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %})jinja";

constexpr std::array chat_forms{
    ChatForm{"chatml", "<|im_start|>", "\n", "<|im_end|>", "\n", chatml_body},
    ChatForm{"llama3", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "", llama3_body}};

bool is_token(const Tokenizer& tokenizer, std::string_view marker) {
  const AddedToken* token = tokenizer.added(marker);
  return token != nullptr && !token->strips_left && !token->strips_right;
}

// In one pass, since a token's text may itself look like a placeholder.
std::string filled_in(std::string_view body, const std::map<std::string_view, std::string>& values) {
  std::string text;
  for (size_t start = body.find('@'); start != std::string_view::npos; start = body.find('@')) {
    const size_t end = body.find('@', start + 1);
    text.append(body.substr(0, start)).append(values.at(body.substr(start + 1, end - start - 1)));
    body.remove_prefix(end + 1);
  }
  return text.append(body);
}

}  // namespace

std::string start_text(const Tokenizer& tokenizer) {
  std::string text;
  for (const int32_t id : tokenizer.start_tokens()) text += tokenizer.text_of(id);
  return text;
}

const ChatForm* ChatForm::named(std::string_view name) {
  const auto* form = std::ranges::find(chat_forms, name, &ChatForm::name);
  return form != chat_forms.end() ? form : nullptr;
}

bool ChatForm::has_closing_in(const Tokenizer& tokenizer) const { return is_token(tokenizer, closing); }

std::string ChatForm::question(std::string_view text) const {
  return fmt::format("{0}user{1}{2}{3}{4}{0}assistant{1}", opening, after_role, text, closing, separator);
}

std::string ChatForm::source(const Tokenizer& tokenizer, bool with_generation_marks) const {
  const std::optional<int32_t> end = tokenizer.end_token();
  if (!has_closing_in(tokenizer) && !end)
    refuse("the tokenizer has neither {} nor an end token, so no answer could end.", closing);
  const std::string llama_start = "<|begin_of_text|>";
  const std::string start = name == "llama3" && is_token(tokenizer, llama_start) ? llama_start : start_text(tokenizer);
  return filled_in(
      body,
      {{"START", json_text(start)},
       {"CLOSING", json_text(has_closing_in(tokenizer) ? std::string(closing) : tokenizer.text_of(end.value_or(0)))},
       {"MARK", with_generation_marks ? "{% generation %}" : ""},
       {"END_MARK", with_generation_marks ? "{% endgeneration %}" : ""}});
}

std::string ChatForm::with_tools_added(std::string own, const Tokenizer& tokenizer) const {
  if (own.ends_with('\n')) own.pop_back();  // Jinja drops it only at the end of the whole source
  const bool has_marks = own.find("endgeneration") != std::string::npos;
  // The empty expressions keep Jinja from trimming the white space at the ends of the model's own source.
  return "{%- if tools or messages | selectattr('tool_calls') | list %}\n" + source(tokenizer, has_marks) +
         "\n{%- else %}{{ '' }}" + own + "{{ '' }}{% endif %}";
}

}  // namespace shardwise
