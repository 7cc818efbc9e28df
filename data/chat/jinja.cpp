#include "data/chat/jinja.h"

#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr int most_children = 32;  // each takes about 20 MiB
constexpr PythonChild::Library jinja2{"jinja2", "`apt-get install python3-jinja2` or `pip install jinja2`",
                                      "conversations"};

}  // namespace

const char* JinjaTemplate::script() {
  return
#include "render_script.inc"
      ;
}

JinjaTemplate::JinjaTemplate(const std::map<std::string, std::string>& sources, const Json& variables,
                             const std::string& today)
    : setup_(json_text({{"sources", sources}, {"variables", variables}, {"today", today}})) {}

std::unique_ptr<PythonChild> JinjaTemplate::take_child() const {
  std::unique_lock lock(mutex_);
  given_back_.wait(lock, [this] { return busy_ < most_children; });
  ++busy_;
  if (idle_.empty()) return nullptr;
  std::unique_ptr<PythonChild> child = std::move(idle_.back());
  idle_.pop_back();
  return child;
}

void JinjaTemplate::give_back(std::unique_ptr<PythonChild> child) const {
  const std::lock_guard lock(mutex_);
  if (child) idle_.push_back(std::move(child));
  --busy_;
  given_back_.notify_one();
}

void JinjaTemplate::rest() const {
  const std::lock_guard lock(mutex_);
  idle_.clear();
}

RenderedChat JinjaTemplate::render(const Conversation& conversation, bool prompt, DataNotes& notes) const {
  const std::string request = fmt::format(
      R"({{"messages":{},"variables":{},"targets":{},"passed_over":{},"prompt":{}}})", json_text(conversation.messages),
      json_text(conversation.variables), json_text(conversation.targets), json_text(conversation.passed_over), prompt);
  std::unique_ptr<PythonChild> child = take_child();
  std::optional<std::string> answer;
  try {
    if (!child) {
      child = std::make_unique<PythonChild>(script(), jinja2);
      child->ask(setup_);
    }
    answer = child->ask(request);
  } catch (const std::exception&) {
    give_back(nullptr);
    throw;
  }
  give_back(answer ? std::move(child) : nullptr);
  if (!answer) refuse("Python ended while it ran the chat template, which may take 20 seconds for one conversation.");

  Json reply = parse_own_json(*answer);
  if (reply.contains("error")) throw InputError(reply["error"].get<std::string>());
  for (const Json& field : reply["ignored"]) notes.ignore(field);
  return {std::move(reply["text"].get_ref<std::string&>()), reply["spans"], reply["marked"]};
}

}  // namespace shardwise
