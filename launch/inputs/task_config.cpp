#include "launch/inputs/task_config.h"

#include <algorithm>
#include <array>

#include "data/rows/scored_rows.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

using Labels = std::vector<std::string>;

// transformers' names for classes that have none.
Labels numbered_labels(int64_t count) {
  Labels labels;
  for (int64_t label = 0; label < count; ++label) labels.push_back(fmt::format("LABEL_{}", label));
  return labels;
}

std::string some_of(const auto& names) {
  constexpr size_t most = 8;
  Labels shown_names;
  for (const std::string& name : names) {
    if (shown_names.size() < most) shown_names.push_back(shown(name));
  }
  if (names.size() > most) shown_names.push_back(fmt::format("{} more", names.size() - most));
  return listed(shown_names, "and");
}

// Empty if the config has no id2label.
Labels labels_in(const Json& config, const std::string& place) {
  const Json names = config.value("id2label", Json());
  Labels labels;
  for (size_t label = 0; label < names.size(); ++label) {
    const Json name = names.is_object() ? names.value(std::to_string(label), Json()) : Json();
    if (!name.is_string() || names.size() > most_classes)
      refuse(R"({}id2label is {}, but it must name each class from 0 up, as {{"0": "no", "1": "yes"}} does.)", place,
             shown(names));
    labels.push_back(name);
  }
  return labels;
}

bool is_classifier(const Json& config) {
  return std::ranges::any_of(config.value("architectures", Json::array()), [](const Json& name) {
    return name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification");
  });
}

// Empty unless the folder or the adapter has a head for scores.
Labels stored_labels(const Json& config, const ModelSource& source) {
  const int64_t of_adapter = source.adapter ? source.adapter->classes : 0;
  if (!is_classifier(config) && of_adapter == 0) return {};
  const Labels named = labels_in(config, source.config.value_or("").string() + ": ");
  const int64_t usual = as_integer(config.value("num_labels", Json())).value_or(2);
  const int64_t count = of_adapter > 0 ? of_adapter : (named.empty() ? usual : std::ssize(named));
  return std::ssize(named) == count ? named : numbered_labels(std::clamp<int64_t>(count, 1, most_classes));
}

Labels take_stated_labels(const Setting<int64_t>& count, ModelOverrides& overrides) {
  Json stated = Json::object();
  std::string origin;
  for (const char* key : {"id2label", "label2id"}) {
    const auto entry = overrides.extract(key);
    if (!entry) continue;
    stated[key] = entry.mapped().value;
    origin = entry.mapped().origin;
  }
  if (!stated.contains("id2label") && stated.value("label2id", Json()).is_object()) {
    for (const auto& [name, label] : stated["label2id"].items()) stated["id2label"][json_text(label)] = name;
  }
  const Labels labels = labels_in(stated, origin + ": model.");
  for (size_t label = 0; label < labels.size() && stated.value("label2id", Json()).is_object(); ++label) {
    if (stated["label2id"].value(labels[label], Json()) != label)
      refuse("{}: model.label2id and model.id2label disagree. Keep one.", origin);
  }
  if (!labels.empty() && count.value_or(std::ssize(labels)) != std::ssize(labels))
    count.reject(fmt::format("model.id2label has {}.", counted(std::ssize(labels), "name")));
  return labels;
}

void read_labels(StatedTask& task, const Settings& settings, const Labels& stored, const Labels& named,
                 const Labels& found) {
  const Setting<int64_t>& count = settings.task.num_labels;
  if (task.name == reward_task) {
    if (count.value_or(1) != 1) count.reject("a reward model has one score.");
    task.labels = numbered_labels(1);
  } else if (!named.empty()) {
    task.labels = named;
  } else if (!stored.empty() && count.value_or(std::ssize(stored)) == std::ssize(stored)) {
    task.labels = stored;
  } else {
    task.labels = numbered_labels(count.value_or(2));
  }
  task.replaces_stored_head = !stored.empty() && stored.size() != task.labels.size();
  task.data_decides_labels =
      task.name == classification_task && named.empty() && (stored.empty() || task.replaces_stored_head);
  if (task.data_decides_labels && !found.empty()) task.labels = found;
  if (task.name == reward_task)
    task.loss = {.kind = SampleLoss::Kind::reward, .centering = static_cast<float>(*settings.task.centering)};
  if (task.name == classification_task && task.labels.size() == 1) task.loss.kind = SampleLoss::Kind::regression;
}

void read_preference_loss(StatedTask& task, const TaskSettings& keys) {
  constexpr std::array names{"sigmoid", "hinge", "ipo", "sft"};
  const Labels types = keys.loss_type.value_or({"sigmoid"});
  const std::vector<double> weights = keys.loss_weights.value_or(std::vector<double>(types.size(), 1));
  if (weights.size() != types.size())
    keys.loss_weights.reject(fmt::format("loss_type has {}.", counted(std::ssize(types), "name")));
  std::array<double, names.size()> sums{};
  for (size_t index = 0; index < types.size(); ++index) {
    const auto* const found = std::ranges::find(names, types[index]);
    if (found == names.end())
      keys.loss_type.reject(
          fmt::format("shardwise has no loss {}. DPO has sigmoid, hinge, ipo and sft.", shown(types[index])));
    sums.at(found - names.begin()) += weights[index];
  }
  if (std::ranges::max(sums) == 0)
    (types.empty() ? keys.loss_type.entry() : keys.loss_weights.entry()).reject("then nothing would be learnt.");
  task.loss = {SampleLoss::Kind::preference, static_cast<float>(*keys.beta), static_cast<float>(sums[0]),
               static_cast<float>(sums[1]), static_cast<float>(sums[2])};
  task.sft_weight = sums[3];
}

void check_plain_loss(const Setting<Labels>& loss_type, const std::string& task) {
  for (const std::string& type : loss_type.value_or({})) {
    if (type != "nll" && type != "chunked_nll")
      loss_type.reject(
          fmt::format("the task {} has only its own loss, which is nll. For DPO's losses, set task to dpo.", task));
  }
}

void check_problem_type(const Json& type, const StatedTask& task, const std::string& place) {
  if (type.is_null() || task.name != classification_task) return;
  if (type == "regression" ? task.labels.size() == 1 : type == "single_label_classification" && task.labels.size() > 1)
    return;
  refuse("{}problem_type is {}, but shardwise has only single_label_classification, and regression with num_labels 1.",
         place, shown(type));
}

// Names that differ only in their letter case are more likely one class than two.
void check_names_differ(const std::set<std::string>& names) {
  std::map<std::string, std::string> folded;
  for (const std::string& name : names) {
    const auto [other, is_new] = folded.emplace(lowercase(name), name);
    if (!is_new)
      refuse(
          "the data has the labels {} and {}. Spell them alike, or if they are two classes, list all in "
          "model.id2label.",
          shown(other->second), shown(name));
  }
}

Labels labels_of_data(const Settings& settings, const FoundLabels& found) {
  const Setting<int64_t>& count = settings.task.num_labels;
  if (found.names.empty()) {
    if (count.has_value() || found.has_fractions) return numbered_labels(count.value_or(1));
    if (found.largest >= most_classes)
      refuse("the data has the label {:g}, which is too large for a class. For regression, set num_labels to 1.",
             found.largest);
    return numbered_labels(static_cast<int64_t>(std::max(2.0, found.largest + 1)));
  }
  check_names_differ(found.names);
  if (found.names.size() == 1)
    refuse("every row has the label {}, so there is nothing to tell apart.", some_of(found.names));
  if (count.value_or(std::ssize(found.names)) != std::ssize(found.names))
    count.reject(fmt::format("the data has {}: {}. To name others too, list all in model.id2label.",
                             counted(std::ssize(found.names), "label"), some_of(found.names)));
  return {found.names.begin(), found.names.end()};
}

const char* usual_task(const Json& config) {
  const bool is_bert_encoder =
      config.value("model_type", Json()) == "bert" && config.value("is_decoder", Json()) != true;
  return is_bert_encoder ? question_answering_task : causal_lm_task;
}

}  // namespace

StatedTask read_task(const Settings& settings, const ModelSource& source, ModelOverrides& overrides,
                     const Labels& found) {
  const TaskSettings& keys = settings.task;
  const Json stored = source.config ? read_json_object(*source.config) : Json::object();
  const Json config = ConfigFile(source.config, overrides).values();
  const bool scores = is_classifier(config) || (source.adapter && source.adapter->has_scores);
  StatedTask task{
      {.name = keys.name.value_or(scores ? classification_task : usual_task(config)), .drops = !*keys.disable_dropout}};
  task.name == dpo_task ? read_preference_loss(task, keys) : check_plain_loss(keys.loss_type, task.name);
  if (source.adapter && source.adapter->has_scores && !task.has_scores())
    keys.name.reject(
        fmt::format("the adapter in {} is for sequence classification.", source.trained.value_or("").string()));
  if (!task.has_scores()) {
    if (keys.num_labels.has_value()) keys.num_labels.reject("that is for the task classification.");
    return task;
  }
  const auto problem_type = overrides.extract("problem_type");
  read_labels(task, settings, stored_labels(stored, source), take_stated_labels(keys.num_labels, overrides), found);
  if (problem_type && problem_type.mapped().value == "regression" && task.data_decides_labels &&
      !keys.num_labels.has_value())
    refuse("{}: model.problem_type is regression, so set num_labels to 1.", problem_type.mapped().origin);
  if (problem_type) check_problem_type(problem_type.mapped().value, task, problem_type.mapped().origin + ": model.");
  if (!problem_type && !task.data_decides_labels && !task.replaces_stored_head && is_classifier(stored))
    check_problem_type(stored.value("problem_type", Json()), task, source.config.value_or("").string() + ": ");
  return task;
}

Labels settle_labels(const Settings& settings, const ModelDescription& model, const FoundLabels& of_training,
                     const FoundLabels& found) {
  if (found.has_numbers() && !found.names.empty())
    refuse("some labels are numbers, and others are names, such as {}. Use one kind.", shown(*found.names.begin()));
  const Labels labels = model.data_decides_labels ? labels_of_data(settings, found) : model.labels;
  for (const std::string& name : found.names) {
    if (labels.size() == 1)
      refuse("the data has the label {}, but a model with one output needs numbers.", shown(name));
    if (std::ranges::count(labels, name) == 0)
      refuse("the data has the label {}, but the model's are {}.{}\nTo give them other names, set model.id2label.",
             shown(name), some_of(labels), did_you_mean(name, labels));
  }
  if (labels.size() == 1 || !found.has_numbers()) return labels;
  const double least = of_training.least < 0 ? of_training.least : found.least;
  if (found.has_fractions || of_training.least < 0 || found.least < -1 ||
      found.largest >= static_cast<double>(labels.size())) {
    refuse(
        "the labels run from {:g} to {:g}, but classes are whole numbers from 0 to {}. For regression, set num_labels "
        "to 1.",
        least, found.largest, labels.size() - 1);
  }
  return labels;
}

ClassNumbers number_classes(const Labels& labels) {
  ClassNumbers numbers{.is_regression = labels.size() == 1};
  for (int32_t label = 0; label < std::ssize(labels); ++label)
    numbers.by_name.emplace(Hash::short_digest(labels[label]), label);
  return numbers;
}

}  // namespace shardwise
