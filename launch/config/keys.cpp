#include "launch/config/keys.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <vector>

#include "data/rows/columns.h"
#include "data/rows/scored_rows.h"
#include "data/tokenizer/tokenizer_config.h"
#include "launch/config/key_table.h"
#include "models/hf/peft.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

using namespace rules;
using enum Affects;

constexpr int64_t most_steps = int64_t{1} << 32;
constexpr int64_t largest_batch = int64_t{1} << 24;

ValueRule float_type() {
  return choice({"fp32", "bf16", "fp16"},
                {{"float32", "fp32"}, {"bfloat16", "bf16"}, {"bfp16", "bf16"}, {"float16", "fp16"}});
}

// A number of steps from `least` up, or a share of the run.
ValueRule interval(int64_t least) {
  return either(whole(least, most_steps), positive(1),
                fmt::format("it must be a whole number from {} up, or a share of the run below 1.", least));
}

// Accepts plain paths, or objects with a path, a weight and columns.
ValueRule training_files(const ValueRule& files, const ValueRule& entry) {
  return either(
      either(files, entry, ""), list_of(either(a_path(), entry, ""), 1, SIZE_MAX),
      R"(it must be a file, a glob, or a list of them. An entry may be {"path": ..., "weight": ..., "columns": ...}, with a weight above 0, and may also have config, split, fields, and a fraction up to 1.)");
}

// One set, or several by their names, which become parts of the names of metrics and of files.
ValueRule evaluation_files(const ValueRule& files, const ValueRule& entry) {
  const ValueRule one = either(either(files, entry, ""), list_of(entry, 1, SIZE_MAX), "");
  ValueRule named = object_of(one);
  named.canonical = [sets = named.canonical](const Json& value) {
    const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-' || c >= 0x80; };
    bool has_plain_names = !value.empty();
    for (const auto& item : value.items())
      has_plain_names &= !item.key().empty() && std::ranges::all_of(item.key(), is_plain);
    return has_plain_names && !value.contains("path") ? sets(value) : std::nullopt;
  };
  return either(
      one, named,
      R"(it must be a file, a glob, or a list of them. Several sets go by names of letters, digits, - and _, as in {"code": "a.jsonl", "chat": "b.jsonl"}.)");
}

// One text stands for a list of one.
ValueRule texts(const char* demand) {
  ValueRule rule = either(text(demand), list_of(text(demand), 0, SIZE_MAX), demand);
  rule.canonical = [given = rule.canonical](const Json& value) {
    return given(value.is_string() ? Json::array({value}) : value);
  };
  return rule;
}

ValueRule special_tokens_rule() {
  const ValueRule token = text("");
  std::map<std::string, ValueRule> roles{{"additional_special_tokens", list_of(token, 0, SIZE_MAX)}};
  for (const char* role : special_token_roles) roles[role] = token;
  return either(
      list_of(token, 0, SIZE_MAX), record(roles),
      R"(it must be a list of tokens, or an object such as {"pad_token": "<pad>", "additional_special_tokens": ["<a>"]}.)");
}

void add_data(KeyTable& keys) {
  keys.topic = "Model and data";
  const ValueRule files =
      either(a_path(), list_of(a_path(), 1, SIZE_MAX), "it must be a file, a glob, or a list of them.");
  const ValueRule field = text("it must be the name of a field.");
  keys.add(
      "model.from", a_path(), results,
      "A Hugging Face folder with safetensors weights, a PEFT folder, or the hub name of either. For `eval` it may "
      "be a checkpoint. The other keys of `model` override its `config.json`.",
      described("a fresh model"));
  keys.add("model_revision", text("it must be a branch, a tag or a commit."), results,
           "The branch, tag or commit of a model on the hub.", described("`main`"));
  keys.add("model.backend", choice({"auto", "native", "pytorch"}), execution,
           "`native` takes a [built-in family](models.md), and `pytorch` [transformers' own code](pytorch.md). `auto` "
           "takes the built-in family if there is one.",
           is("auto"));
  keys.add("model.trust_remote_code", flag(), execution, "Allows the Python code in a model's folder to run.",
           is(false));
  keys.add("model.base", a_path(), one_host, "Where the base of a PEFT folder or a checkpoint is now.",
           described("where that says"));
  keys.add("model.allow_other_base", flag(), execution,
           "Applies an adapter to [a base with other weights](lora.md#the-base) than it was trained on.", is(false));
  keys.add("model.ignore_weights", texts("it must be a list of patterns."), execution,
           "Shell patterns for tensors in the model's folder that the model has no use for. Any other such tensor is "
           "refused.",
           is(Json::array()));
  std::map<std::string, ValueRule> columns;
  for (const std::string_view name : column_names) columns[std::string(name)] = field;
  std::map<std::string, ValueRule> entry{{"path", files},
                                         {"columns", record(columns)},
                                         {"config", text("")},
                                         {"split", text("")},
                                         {"fields", list_of(field, 1, SIZE_MAX)}};
  const ValueRule evaluated = record(entry, {"path"});
  entry.insert({{"weight", positive(1e30)}, {"fraction", either(positive(1), between(1, 1), "")}});
  keys.add(
      "data.train", training_files(files, record(entry, {"path"})), results,
      R"(The training set: a file, a glob, a folder, [a set on the hub](data.md#sets-on-the-hub), or a list of them. Entries such as `{"path": ..., "weight": ...}` are [mixed](data.md#mixing-sets). `random` gives [random tokens](data.md#random-tokens).)");
  keys.add("data.eval", evaluation_files(files, evaluated), execution,
           "The evaluation set, in the same form but without weights. An object names several, which each get a loss.");
  keys.add("dataset_config", text("it must be a name."), tokens,
           "The config of a set on the hub or in a folder, where its entry names none.",
           described("the set's own default"));
  keys.add("dataset_train_split", text("it must be a name."), tokens,
           "Its split for training, such as `train_sft` or `train[:1000]`.", described("`train`"));
  keys.add("dataset_test_split", text("it must be a name."), execution,
           "Its split for evaluation. With an `eval_strategy` and no other evaluation set, it is taken from the set in "
           "`data.train`.",
           described("`test`, or the one for validation"));
  keys.add("data.fraction_seed", whole(0, INT64_MAX), tokens, "The seed that draws the `fraction` of an entry.",
           described("0"));
  keys.add("packing", flag(), results,
           "Makes each sample [a bin of rows](trainer.md#packing) of up to `max_length` tokens, as TRL does.",
           described("false"));
  ValueRule bins = choice({"bfd"}, {{"ffd", "bfd"}});
  bins.demand =
      "shardwise packs only whole rows, as bfd does. To train on text without losing any, set data.join_text to true "
      "in place of packing.";
  keys.add_as(Role::inert, "packing_strategy", bins, execution, "Accepted only as `bfd`, or its old name `ffd`.");
  for (const std::string_view name : column_names)
    keys.add("data.columns." + std::string(name), field, tokens,
             "The files' [own name](data.md#other-column-names) for this field.");
  keys.add("data.add_special_tokens", special_tokens_rule(), tokens,
           "Tokens to [add to the tokenizer](data.md#adding-tokens). The embedding grows where it must.");
  keys.add("data.sequence_length", whole(1, 1 << 24), results, "The most tokens in a sample. Longer rows are cut.",
           described("for a stream the model's context, up to 1024; for rows the longest, which must fit the context"));
  keys.add("data.join_text", flag(), results,
           "Joins rows of `text` into one [stream](data.md#streams). With false, each row is a sample, as in TRL.",
           is(true, "but false in a [Trainer recipe](trainer.md#defaults)"));
  keys.add("data.keep_tail", flag(), results,
           "Makes a last, shorter sample of the end of a stream of text that does not fill a whole one.", is(true));
  keys.add("data.shuffle", flag(), results, "Takes the samples in a seeded random order, which is new in each epoch.",
           is(true));
  keys.add("data.seed", whole(0, INT64_MAX), results, "The seed of that order.", described("`seed`"));
  keys.add("data.tokenizer", a_path(), tokens, "A folder, a hub name or `bytes`.",
           described("the model's; `bytes` for a fresh model"));
  std::vector<std::string> formats(row_format_names.begin(), row_format_names.end());
  formats.emplace_back(plain_text_name);
  keys.add("data.format", choice(formats), tokens,
           "Which fields rows have. [Data](data.md) lists the formats. `plain` reads a text file as text although it "
           "starts as JSON does.",
           described("that of each file's first row"));
  keys.add("data.chat_template",
           either(choice({"chatml", "llama3"}), a_path(),
                  "it must be chatml, llama3, a Jinja template, its file, or the folder of a tokenizer."),
           tokens,
           "`chatml`, `llama3`, a Jinja template, its file, or the folder or hub name of a tokenizer that has one.",
           described("the model's"));
  keys.add("data.require_end_token", flag(), execution,
           "Refuses a chat template that closes no answer with a token, since the model could not learn to stop.",
           is(true));
  keys.add(
      "data.roles",
      either(object_of(text("")), exactly(Json::object()), R"(it must be an object such as {"bot": "assistant"}.)"),
      tokens, R"(What the data's own [roles](data.md#roles) stand for, such as `{"bot": "assistant"}`.)");
  keys.add("data.ignore_fields", texts("it must be a list of names of fields."), tokens,
           "Fields of rows or of turns that are passed over, although they would change the loss. A role here lets the "
           "chat template leave out its turns.");
  keys.add("assistant_only_loss", flag(), tokens, "With false, every token of a conversation is a target.", is(true));
  keys.add("completion_only_loss", flag(), tokens, "With false, a row's `prompt` is a target too.", is(true));
  keys.add("data.chat_date", text(R"(it must be a date as text, such as "26 Jul 2024".)"), tokens,
           "The date for a chat template that states today's.", described("the day on which the run began"));
  keys.add("data.eval_fraction", positive(1), results,
           "Holds out this fraction of `data.train` in place of `data.eval`. The seed decides which samples.");
  keys.add("data.eval_samples", whole(1, most_steps), results, "The same as a number of samples.");
  keys.add(
      "data.eval_overlap", choice({"refuse", "drop", "keep"}), tokens,
      "For [rows that are in both sets](data.md#held-out-rows): `drop` leaves them out of the training, and `keep` "
      "trains on them.",
      is("refuse"));
  keys.add("data.max_eval_samples", whole(1, most_steps), execution,
           "Evaluates only this many samples: the first of `data.eval`, or of those held out.", described("all"));
  keys.add("data.max_answer_length", whole(1, 1 << 24), execution,
           "The most tokens in an answer that BERT's `eval` finds.", is(30));
  keys.add("data.cache_dir", a_path(), one_host, "Where tokenised files are kept.",
           described("`$SHARDWISE_CACHE`, or else `~/.cache/shardwise`"));
  keys.add("data.cache_limit", memory_size(), one_host,
           "Beyond this size, [the cache](data.md#the-cache) drops the entries that have gone unused for longest.",
           is("50GB"));
}

void add_task(KeyTable& keys) {
  keys.topic = "Task";
  keys.add("task", choice({"causal_lm", "dpo", "reward", "classification", "question_answering"}), results,
           "What is learnt: `causal_lm`, [`dpo`, `reward`, `classification`](tasks.md) or `question_answering`.",
           described("what the folder's `architectures` says, or `causal_lm`"));
  keys.add("beta", positive(), results,
           "For DPO: the scale of the rewards. A higher value keeps the model closer to the reference.", is(0.1));
  keys.add("loss_type", texts("it must be a name or a list of names."), results,
           "For DPO: one or several of `sigmoid`, `hinge`, `ipo` and `sft`. `causal_lm` takes `nll`.",
           described("`sigmoid`"));
  keys.add("loss_weights", list_of(at_least(0), 1, 64, "it must be a list of numbers from 0 up."), results,
           "A weight for each entry of `loss_type`.", described("1 each"));
  keys.add("model.reference", a_path(), results,
           "For DPO: the folder or hub name of the [reference model](tasks.md#the-reference).",
           described("the weights that the training starts from"));
  keys.add("center_rewards_coefficient", at_least(0), results,
           "For a reward model: the weight of a penalty on the squared sum of a pair's two scores.", is(0));
  keys.add("num_labels", whole(1, most_classes), results, "For a classifier: the number of classes. 1 is regression.",
           described("that of the folder's head, or else [what the data has](tasks.md#classification)"));
  keys.add("pad_token", text("it must be a token."), tokens,
           "For a decoder with a score head: a row's score is that of its last other token.",
           described("the tokenizer's, or else its end token"));
  keys.add("disable_dropout", flag(), results, "Switches off every dropout, LoRA's too.",
           is(false, "but true for `dpo` and `reward`"));
}

void add_tuning(KeyTable& keys) {
  keys.topic = "Frozen weights, LoRA and QLoRA";
  keys.add(
      "freeze", texts("it must be a list of patterns."), results,
      "Shell patterns over transformers' tensor names, such as `model.layers.0.*`. What they match is not trained.",
      is(Json::array()));
  keys.add("lora.enabled", flag(), results, "Trains [LoRA adapters](lora.md), and freezes all else.",
           described("true if there is a `lora` section"));
  keys.add("lora.from", a_path(), results, "A PEFT folder to go on from. Its settings replace the defaults below.",
           described("fresh adapters"));
  keys.add("lora.r", whole(1, largest_lora_rank), results, "The rank of each adapter.", is(8));
  keys.add("lora.lora_alpha", positive(), results, "An adapter's output is scaled by this over the rank.", is(8));
  keys.add("lora.use_rslora", flag(), results, "Scales by `lora_alpha` over the square root of the rank instead.",
           is(false));
  keys.add("lora.lora_dropout", at_least(0, 1), results, "The dropout on an adapter's input.", is(0));
  keys.add("lora.target_modules", target_modules_rule(), results,
           "The layers that get adapters: `all-linear`, a list of names such as `q_proj`, or a regular expression for "
           "their whole names.",
           is("all-linear"));
  keys.add("lora.target_parameters", module_names_rule(), results,
           "[Fused experts](pytorch.md#lora-and-qlora) that get adapters, such as `mlp.experts.down_proj`.",
           is(Json::array()));
  keys.add("lora.modules_to_save", module_names_rule(), results,
           "Modules that are trained whole and saved with the adapters, such as `lm_head`.", is(Json::array()));
  keys.add("lora.task_type", choice({"CAUSAL_LM", "SEQ_CLS", "QUESTION_ANS"}), execution,
           "PEFT's key. It must agree with `task`, or have TRL's default, `CAUSAL_LM`.");
  keys.add("lora.allow_changed_base", flag(), execution,
           "Trains an adapter that [PEFT alone would load wrongly](lora.md#what-peft-loads), since the run changes the "
           "base's config or its end token.",
           is(false));
  keys.add("quantization", choice({"none", "nf4"}), results,
           "`nf4` holds the frozen linear weights of the blocks in 4.5 bits each.",
           is("none", "but `nf4` for a bitsandbytes folder, and for an adapter that was trained so"));
}

void add_batch(KeyTable& keys) {
  keys.topic = "Batch and length";
  keys.add("train_batch_size", whole(1, largest_batch), results,
           "The samples in a step: micro-batch x accumulation x ranks. Any two of the three keys give the third.");
  keys.add("train_micro_batch_size_per_gpu", whole(1, largest_batch), rounding,
           "The samples that a rank takes through the model at once.", is(8, "without `train_batch_size`"));
  keys.add("gradient_accumulation_steps", whole(1, largest_batch), execution,
           "The micro-batches that each rank runs in a step.", is(1));
  keys.add("micro_batch_tokens", whole(1, INT32_MAX), rounding,
           "[Packs](memory.md#packing) a step's samples into micro-batches of at most this many tokens. The three keys "
           "above then only give the samples in a step.",
           described("off"));
  keys.add("max_steps", whole(1, most_steps), length,
           "The number of steps. It overrides `num_train_epochs`, unless a later file or `--set` gives that.");
  keys.add("num_train_epochs", positive(1e6), length,
           "The passes over the training set, which may be a fraction. The last step takes the samples that are left.",
           is(1, "but 3 in a [Trainer recipe](trainer.md#defaults)"));
  keys.add("seed", whole(0, INT64_MAX), results, "Seeds fresh weights, dropout and the order of the samples.", is(42));
}

void add_optimizer(KeyTable& keys) {
  keys.topic = "Optimizer";
  ValueRule types = choice({"Adam", "AdamW", "AdamW8bit", "Muon", "Lion", "SGD"}, {{"fusedadam", "Adam"},
                                                                                   {"cpuadam", "Adam"},
                                                                                   {"pagedadamw8bit", "AdamW8bit"},
                                                                                   {"fusedlion", "Lion"},
                                                                                   {"cpulion", "Lion"}});
  types.demand = "shardwise has only the optimizers AdamW, Adam, AdamW8bit, Muon, Lion and SGD.";
  keys.add(
      "optimizer.type", types, results,
      "`AdamW`, `Adam`, [`AdamW8bit`, `Muon`, `Lion` or `SGD`](optimizers.md). `FusedAdam` and `CPUAdam` mean `Adam`.",
      is("AdamW"));
  keys.add(
      "optimizer.groups",
      list_of(
          record({{"match", texts("")}, {"lr_factor", at_least(0)}, {"weight_decay", at_least(0)}}, {"match"}), 0,
          10'000,
          R"(it must be a list of objects such as {"match": "*.embed_tokens.*", "lr_factor": 0.1, "weight_decay": 0}.)"),
      results, "[Other rates and decays](optimizers.md#groups) for the tensors that a shell pattern matches.");
  keys.add("optimizer.params.lr", at_least(0), results, "The learning rate.",
           is(5e-5, "but 1e-6 for `dpo`, 1e-4 for `reward`, and 1e-3 with Muon"));
  keys.add("optimizer.params.betas", list_of(at_least(0, 1), 2, 2, "it must be two numbers from 0 to below 1."),
           results, "The decay rates of Adam's first and second moment, or Lion's two.",
           is({0.9, 0.999}, "but 0.9 and 0.99 for the type `Lion`"));
  keys.add("optimizer.params.eps", at_least(1e-30), results, "Adam's epsilon, added to the root of the second moment.",
           is(1e-8));
  keys.add("optimizer.params.weight_decay", at_least(0), results,
           "The weight decay. It spares biases and norms: all tensors of one dimension.",
           is(0, "but 0.01 with `torch_adam`"));
  keys.add("optimizer.params.adam_w_mode", flag(), results,
           "For `Adam`: true decouples the weight decay as AdamW does, and false adds it to the gradient.", is(true));
  keys.add("optimizer.params.bias_correction", flag(), results, "Applies Adam's bias correction.", is(true));
  keys.add("optimizer.params.momentum", at_least(0, 1), results, "The momentum of Muon or SGD.",
           described("0.95 for Muon, and 0 for SGD"));
  keys.add("optimizer.params.nesterov", flag(), results, "Nesterov's momentum, for Muon or SGD.",
           described("true for Muon, and false for SGD"));
  keys.add("optimizer.params.ns_steps", whole(1, 99), results, "Muon's Newton-Schulz steps.", is(5));
  keys.add("optimizer.params.adjust_lr_fn", choice({"original", "match_rms_adamw"}), results,
           "How Muon scales a matrix's rate by its shape. With `match_rms_adamw`, AdamW's rates carry over.",
           is("original"));
  keys.add("optimizer.params.adam_lr", at_least(0), results, "With Muon: the peak rate of the tensors that get AdamW.",
           described("`lr`"));
  keys.add_as(Role::spelling, "optimizer.params.muon_lr", at_least(0), results,
              "DeepSpeed's name for Muon's `lr`. An `lr` beside it is then `adam_lr`.");
  keys.add("optimizer.params.torch_adam", flag(), execution, "Takes PyTorch's default for the weight decay.",
           is(false));
  keys.add("gradient_clipping", at_least(0), results, "Clips the gradient to this global norm. 0 turns clipping off.",
           is(1));
  keys.add("max_skipped_steps", whole(1, most_steps), execution,
           "Ends the run after this many steps in a row whose gradient is not finite.", is(100));
}

void add_scheduler(KeyTable& keys) {
  keys.topic = "Learning rate schedule";
  keys.add("scheduler.type", choice({"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"}), results,
           "After the warm-up, `WarmupLR` keeps the learning rate constant, `WarmupDecayLR` decays it linearly, and "
           "`WarmupCosineLR` decays it along a cosine.",
           described("a constant learning rate"));
  keys.add("scheduler.params.warmup_num_steps", whole(0, most_steps), results,
           "The steps of the warm-up. Values below 2 act as 2.", is(1000, R"(but 0 if it is `"auto"`)"));
  keys.add("scheduler.params.warmup_type", choice({"log", "linear"}), results,
           "How the learning rate rises: `log` or `linear`.", is("log"));
  keys.add("scheduler.params.warmup_min_lr", at_least(0), results,
           "The learning rate at which the warm-up starts and a linear decay ends. Not for `WarmupCosineLR`.", is(0));
  keys.add("scheduler.params.warmup_min_ratio", at_least(0), results,
           "For `WarmupCosineLR`: the first learning rate, as a fraction of `lr`.", is(0));
  keys.add("scheduler.params.cos_min_ratio", at_least(0), results,
           "For `WarmupCosineLR`: the last learning rate, as a fraction of `lr`.", is(1e-4));
  keys.add("scheduler.params.total_num_steps", whole(1, most_steps), results, "The step at which the decay ends.",
           described("the run's last step"));
}

void add_precision(KeyTable& keys) {
  keys.topic = "Precision";
  keys.add("bf16.enabled", flag(), results,
           R"(Trains in bf16. `"auto"` does if the device multiplies matrices in bf16 and fp16 is off.)", is(false));
  keys.add(
      "bf16.bf16_master_weights_and_grads", flag(), results,
      "Stores the master weights and the gradient sums in bf16, rounded stochastically. It goes with any precision.",
      is(false));
  keys.add("bf16.bf16_optimizer_states", flag(), results,
           "Stores the optimizer's moments in the same way. It needs the key before it.", is(false));
  keys.add("fp16.enabled", flag(), results,
           R"(Trains in fp16, with loss scaling. `"auto"` does on a GPU without bf16.)", is(false));
  keys.add("fp16.loss_scale", at_least(0, 1e30), results, "A fixed loss scale. 0 makes it dynamic.", is(0));
  keys.add("fp16.initial_scale_power", whole(0, 100), results, "A dynamic loss scale starts at 2 to this power.",
           is(16));
  keys.add("fp16.loss_scale_window", whole(1, most_steps), results,
           "The loss scale doubles after this many steps without an overflow.", is(1000));
  keys.add("fp16.hysteresis", whole(0, most_steps), results, "The loss scale halves after this many overflows.", is(2));
  keys.add("fp16.consecutive_hysteresis", flag(), results, "Each step without an overflow resets that count.",
           is(false));
  keys.add("fp16.min_loss_scale", at_least(0, 1e30), results, "An overflow at this loss scale ends the run.", is(1));
  keys.add("tf32", flag(), results,
           "Lets matrix multiplications round their factors to about 11 bits, and still sum in fp32. A GPU from sm_80 "
           "on then runs those of fp32 on its tensor cores. A CPU multiplies scaled 16-bit integers, in 16-bit runs "
           "too, unless its bf16 instructions are as fast.",
           is(false));
  keys.add("communication_data_type", float_type(), results,
           "The type in which gradients are sent: `fp32`, `bf16` or `fp16`. Each rank's is rounded once, and they are "
           "summed in fp32. A single rank rounds nothing, unless `reproducible` is set.",
           described("the type that the model is trained in"));
}

void add_strategy(KeyTable& keys) {
  keys.topic = "Strategy";
  const ValueRule level = numbered({"none", "activation", "norms", "products", "block"},
                                   "it must be 0 to 4, or none, activation, norms, products or block.");
  keys.add("strategy", choice({"manual", "auto"}), execution,
           "With `auto`, the planner chooses what the config leaves open, in place of the defaults here.",
           is("manual"));
  keys.add("hardware", a_path(), one_host, "A hardware file, whose figures predict a step's time.");
  keys.add("zero_optimization.stage", whole(0, 3), execution,
           "The ZeRO stage. 1 shards the optimizer state, 2 the gradients too, and 3 the parameters too.", is(0));
  keys.add(
      "zero_optimization.shard_ranks", whole(0, 1 << 24), execution,
      "At stages 2 and 3, gradients and parameters are sharded within groups of this many ranks, and cross between "
      "groups once a step. It must divide the number of ranks; 0 means all of them.",
      is(0));
  keys.add("zero_optimization.mics_shard_size", whole(-1, 1 << 24), execution,
           "DeepSpeed's name for `shard_ranks`, where -1 leaves it unset.");
  keys.add("zero_optimization.offload_optimizer.device", choice({"cpu", "nvme", "none"}), execution,
           "`cpu` keeps the optimizer state in host memory, and `nvme` on a disk. Either way the host updates it.",
           is("none"));
  keys.add("zero_optimization.offload_param.device", choice({"cpu", "nvme", "none"}), execution,
           "`cpu` keeps the parameters' shards in host memory, and `nvme` on a disk. It needs stage 3.", is("none"));
  const auto add_to_offloads = [&](const char* name, const ValueRule& rule, Affects affects, const char* meaning,
                                   const Default& value) {
    for (const std::string offload : {"zero_optimization.offload_optimizer.", "zero_optimization.offload_param."})
      keys.add(offload + name, rule, affects, meaning, value);
  };
  add_to_offloads("ratio", between(0, 1), execution, "The share that is offloaded. The rest stays on the device.",
                  is(1));
  add_to_offloads("nvme_ratio", between(0, 1), execution,
                  "With `nvme`: the share, of all, that is on the disk. What else is offloaded stays on the host.",
                  described("all that is offloaded"));
  add_to_offloads("nvme_path", with_home(any_text()), one_host,
                  "A folder on the disk. One serves both offloads, and lets the planner use it.", {});
  for (const char* name : {"zero_optimization.cpu_offload", "zero_optimization.cpu_offload_param"})
    keys.add_as(Role::spelling, name, flag(), execution, "The old spellings of the two offloads.");
  keys.add("offload_activations", flag(), execution,
           "Keeps each block's input in host memory between the forward and the backward pass.", is(false));
  keys.add("tile_mlp", either(flag(), whole(1, 1 << 24), "it must be true, false or a number of tokens."), rounding,
           "Takes a tile of tokens at a time through each block's MLP. True means 1024 on a GPU, and 256 on the CPU.",
           is(false));
  keys.add("share_prefixes", flag(), rounding,
           "Computes the [common start](tasks.md#shared-prefixes) of a micro-batch's rows once.",
           described("`auto`: where the rows have one, and the model has no dropout"));
  keys.add("recompute.level", level, execution,
           "Activation checkpointing: how much of a block the backward pass recomputes. 0 to 4, or `none`, "
           "`activation`, `norms`, `products`, `block`.",
           is(1));
  keys.add("recompute.no_recompute_layers",
           list_of(whole(INT32_MIN, INT32_MAX), 0, SIZE_MAX, "it must be a list of block numbers, counted from 0."),
           execution, "The blocks that stay at level 0, counted from 0.", is(Json::array()));
  keys.add("recompute.layers",
           either(list_of(level, 0, SIZE_MAX), object_of(level),
                  R"(it must be a list with a level (0 to 4) for each block, or an object such as {"0": 4}.)"),
           execution, R"(A list with a level for each block, or an object such as `{"0": 4}`.)");
  keys.add("accumulation_wave",
           either(exactly("all"), whole(1, largest_batch), R"(it must be a whole number from 1 up, or "all".)"),
           execution,
           "The micro-batches in a wave, which share each gather of the weights: at most the accumulation count, or "
           "`all`.",
           is(1));
  keys.add("attention_kernel", choice({"own", "cudnn"}), rounding,
           "On a GPU: `own` is shardwise's flash attention, and `cudnn` is [NVIDIA's](gpus.md#cudnns-attention).",
           is("own"));
  keys.add("reproducible", flag(), results, "Gives the same bits with any number of ranks and any strategy.",
           is(false));
  keys.add("tensor_fusion", flag(), execution,
           "False gives each tensor its own collective and optimizer launch, to measure what fusing them gains.",
           is(true));
  keys.add("memory_limit", memory_size(), one_host,
           "The most device memory for a rank's arena: bytes, or a size such as `16GiB` or `500MB`.",
           described("what is free; for `plan`, no limit"));
  keys.add("host_memory_limit", memory_size(), one_host, "The most host memory for a rank's arena.",
           described("what is free; for `plan`, no limit"));
  keys.add("disk_limit", memory_size(), one_host, "The largest size of a rank's file in `nvme_path`.",
           described("what is free; for `plan`, no limit"));
  keys.add("device", choice({"cpu", "cuda", "auto"}), execution, "`cpu`, `cuda` or `auto`.", is("auto"));
  keys.add("stall_timeout", positive(1e9), execution, "The seconds that a rank waits for another before it fails.",
           is(600));
  keys.add("threads", whole(1, 1024), one_host, "The CPU threads of each rank.",
           described("its share of the physical cores that it is bound to"));
}

void add_output(KeyTable& keys) {
  keys.topic = "Output and checkpoints";
  keys.add("output_dir", a_path(), one_host, "The folder that the run writes to.",
           described("`runs/` and the first config's name"));
  keys.add("logging_steps", interval(1), execution,
           "The steps between printed lines. Here, in `eval_steps` and in `save_steps`, a number below 1 is a share of "
           "the run.",
           is(10));
  keys.add("eval_steps", interval(1), execution, "The steps between evaluations.",
           described("after the last step only"));
  keys.add("eval_on_start", flag(), execution, "Evaluates before the first step too.", is(false));
  keys.add("trace_step", whole(1, most_steps), execution, "Writes this step's timeline as a Chrome trace.");
  keys.add("save_dtype", float_type(), execution, "The type of the weights in `final/`: `fp32`, `bf16` or `fp16`.",
           described("that of the master weights, [which keeps the whole update](running.md#the-type-of-final)"));
  keys.add("max_shard_size", memory_size(), execution, "`final/` is split into files of at most this size.",
           is("50GB"));
  keys.add("save_steps", interval(0), execution,
           "The steps between checkpoints. The last step is saved too. 0 saves only by time or on a signal.", is(500));
  keys.add("save_minutes", positive(), execution, "Also saves when this many minutes have passed since the last save.");
  keys.add("save_in_background", flag(), execution,
           "Copies the state into a buffer on the host, and writes that while training goes on.",
           described("`auto`: [where the buffer fits](checkpoints.md#saving-in-the-background)"));
  keys.add("save_total_limit", whole(0, most_steps), execution, "How many checkpoints are kept. 0 and `null` keep all.",
           is(2, "but all in a [Trainer recipe](trainer.md#defaults)"));
  keys.add("resume_from_checkpoint", either(flag(), a_path(), "it must be true, false or a checkpoint's folder."),
           execution,
           "True resumes from the newest whole checkpoint, if there is one. False refuses an `output_dir` that holds a "
           "run. A path names a checkpoint's folder.",
           is(true));
  keys.add("resume_with_changes", flag(), execution, "Resumes although keys that change the results differ.",
           is(false));
  const auto add_to_monitors = [&](const char* name, const ValueRule& rule, const char* meaning, const Default& value) {
    for (const std::string monitor : {"tensorboard.", "csv_monitor."})
      keys.add(monitor + name, rule, execution, meaning, value);
  };
  add_to_monitors("enabled", flag(), "Writes the curves as TensorBoard events, or as CSV files.", is(false));
  add_to_monitors("output_path", with_home(any_text()), "They go into a folder within this one.",
                  is("", "the working directory"));
  add_to_monitors("job_name", any_text(), "The name of that folder.", is("DeepSpeedJobName"));
  keys.add("wandb.enabled", flag(), execution, "DeepSpeed's way to add `wandb` to `report_to`.", described("false"));
  keys.add("wandb.project", any_text(), execution, "The project in [W&B](monitoring.md#wb-mlflow-and-trackio).",
           described("`$WANDB_PROJECT`, or else `project`"));
  keys.add("wandb.team", any_text(), execution, "The team, or entity, that owns it.", described("W&B's own"));
  keys.add("wandb.group", any_text(), execution, "The group of runs there.");
}

}  // namespace

const std::map<std::string, Key>& known_keys() {
  static const KeyTable table = [] {
    KeyTable keys;
    for (const auto add : {add_data, add_task, add_tuning, add_batch, add_optimizer, add_scheduler, add_precision,
                           add_strategy, add_output, add_trainer_keys, add_deepspeed_keys})
      add(keys);
    return keys;
  }();
  return table.all;
}

Json default_of(const std::string& key) {
  const auto found = known_keys().find(key);
  if (found == known_keys().end() || found->second.by_default.value.is_null()) return nullptr;
  const std::optional<Json> canonical = found->second.canonical(found->second.by_default.value);
  expect(canonical.has_value(), "a key does not take its own default");
  return canonical.value_or(nullptr);
}

Affects affected_by(const std::string& key) {
  // transformers notes these in a config.json, and they say nothing about what the model computes.
  static const std::set<std::string> model_labels{
      "model._name_or_path", "model.architectures",        "model.dtype",
      "model.torch_dtype",   "model.transformers_version", "model.use_cache"};
  for (std::string name = key;; name.resize(name.rfind('.'))) {
    if (known_keys().contains(name)) return known_keys().at(name).affects;
    if (model_labels.contains(name)) return execution;
    if (name.find('.') == std::string::npos) return results;
  }
}

bool is_section(const std::string& key) {
  const auto next = known_keys().lower_bound(key + ".");
  return key.empty() || (next != known_keys().end() && next->first.starts_with(key + "."));
}

Json with_dotted_keys(const Json& config) {
  Json flat = Json::object();
  for (const auto& [name, value] : config.items()) {
    if (!value.is_object()) flat[name] = value;
    const Json members = value.is_object() ? with_dotted_keys(value) : Json::object();
    for (const auto& member : members.items()) flat[name + "." + member.key()] = member.value();
  }
  return flat;
}

bool is_model_override(const std::string& key) { return key.starts_with("model.") && !known_keys().contains(key); }

bool is_in_open_section(const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  return section == "tensorboard" || section == "csv_monitor" || section == "wandb";
}

}  // namespace shardwise
