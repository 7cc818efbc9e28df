// The seam to PyTorch. The Python package implements these classes, and the rest of this folder makes ordinary units of
// them. Descriptions cross the seam as JSON, whose members python/shardwise/_bridge/module.py lists.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/io/file.h"
#include "runtime/io/json.h"
#include "runtime/model.h"

namespace shardwise {

// How PyTorch is to compute on this rank.
struct TorchOptions {
  std::optional<int> gpu{};
  int threads = 1;
  bool reproducible = false;
  bool tf32 = false;
};

struct BridgedPass {
  const std::string& tuning;  // as JSON. Each tuning of a module has adapters and frozen parameters of its own
  int unit;
  bool recomputes;
  const std::vector<std::string>& names;  // of pass.weights
  const Pass& pass;
  std::span<const Tensor> sums;  // For each loss term, an fp32 zero on the device, to which the last unit adds.
};

// A PyTorch module that has been cut into units. Any thread may call it.
class BridgedModule {
 public:
  virtual ~BridgedModule() = default;

  // Its config, parameters, units, projections and loss terms.
  virtual Json outline() const = 0;
  // The memory and the FLOPs of each unit.
  virtual Json footprints(const std::string& tuning, DType type, int64_t row_length, bool recomputes) const = 0;

  virtual void configure(const TorchOptions& options) const = 0;
  virtual void run(const BridgedPass& call) const = 0;

  // Gives it the file, shape and type of each tensor in the folder that its weights come from.
  virtual void open(const Json& stored) const = 0;
  // How its tensors lie in that folder, or without a folder how transformers would save them.
  virtual Json stored_form() const = 0;
  // The starting values of a parameter that the folder holds in another form. Without a folder, those of any parameter.
  virtual void read(const std::string& parameter, uint64_t seed, int64_t first, std::span<float> values) const = 0;
  // The bytes of a tensor that stored_form() lists as given, such as a buffer.
  virtual std::string bytes_of(const std::string& tensor, uint64_t seed) const = 0;
  // Converts whole parameters into the tensors that files hold for them, and passes each of those to `sink`.
  using Tensors = std::map<std::string, std::vector<float>>;
  using StoredSink = std::function<void(const std::string& name, std::span<const float> values)>;
  virtual void convert_for_files(Tensors& parameters, const StoredSink& sink) const = 0;
};

struct ModuleRequest {
  Json config{};                         // a config.json, with the overrides applied
  std::vector<std::string> overrides{};  // the keys that the user has added, and that the model must therefore know
  std::optional<Path> folder{};          // which may hold code of its own
  bool is_fresh = false;
  bool trusts_remote_code = false;
  int64_t classes = 0;  // of a model for sequence classification. A language model has 0
  bool drops = true;    // as in Model
};

class Bridge {
 public:
  virtual ~Bridge() = default;

  virtual std::shared_ptr<const BridgedModule> build(const ModuleRequest& request) const = 0;
};

}  // namespace shardwise
