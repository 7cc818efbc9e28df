// A chat template run by Jinja2, in child processes that run render.py.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "data/notes.h"
#include "runtime/io/json.h"
#include "runtime/io/python.h"

namespace shardwise {

// The arguments of transformers' apply_chat_template, and which messages are trained on.
struct Conversation {
  OrderedJson messages = OrderedJson::array();
  std::vector<bool> targets{};
  OrderedJson variables = OrderedJson::object();  // tools, documents and the template's own
  std::vector<std::string> passed_over{};  // data.ignore_fields. The template may leave out the turns of a role there
};

struct RenderedChat {
  std::string text;
  std::vector<size_t> spans;  // the start and the end of each target, in bytes and in rising order
  bool marked;                // the template's {% generation %} marks gave them
};

class JinjaTemplate {
 public:
  // `sources` are by name, as chat_templates_in() returns them. No process starts until something is rendered.
  JinjaTemplate(const std::map<std::string, std::string>& sources, const Json& variables, const std::string& today);

  // Any thread may call it. With `prompt`, the text ends with the start of the assistant's next turn.
  RenderedChat render(const Conversation& conversation, bool prompt, DataNotes& notes) const;
  // Ends the processes that are idle.
  void rest() const;
  // The text of render.py, on which the targets depend too.
  static const char* script();

 private:
  std::unique_ptr<PythonChild> take_child() const;
  void give_back(std::unique_ptr<PythonChild> child) const;

  std::string setup_;
  mutable std::mutex mutex_;
  mutable std::condition_variable given_back_;
  mutable std::vector<std::unique_ptr<PythonChild>> idle_;
  mutable int busy_ = 0;
};

}  // namespace shardwise
