// What a model is trained for: the inputs that its samples hold, its head, and the terms of its loss.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

class Objective {
 public:
  virtual ~Objective() = default;

  // As the key `task` names it.
  virtual std::string name() const = 0;
  // What each sample must hold for the loss, beside the inputs of the other units.
  virtual std::vector<Input> inputs() const = 0;
  // The format of data files that gives those inputs. If it is empty, each file's first row decides.
  virtual std::string row_format() const { return ""; }
  // The first is the main loss. The logs show the whole loss as "loss", and each term of another name beside it.
  virtual std::vector<LossTerm> terms() const { return {{"loss"}}; }
  // Declares the head's parameters, and returns the unit that takes the output of the model's last unit so far.
  virtual std::shared_ptr<const Unit> make_head(Model& model) const = 0;
};

// A last unit with more needs than other units have. Any Unit can be the last one if it has none of them.
class Head : public Unit {
 public:
  using Unit::Unit;

  // The head sees its last parameter, and the gradient of that, with rows of zeros added up to a multiple of this
  // number. The added rows are in no file, and their gradient must stay zero.
  virtual int64_t table_rows_multiple() const { return 1; }
  // For the planner: the bytes for each token that pass through a buffer in chunks, and so do not show in its size.
  virtual int64_t chunked_bytes_per_token() const { return 0; }

  // A head may derive tensors from a micro-batch's inputs on the host, which then travel to the device with them.
  // This takes those tensors from `memory`. Smaller counts must never need more.
  virtual std::vector<Tensor> carve_prepared(Carver& /*memory*/, const MicroBatchSize& /*size*/) const { return {}; }
  // Fills batch.prepared.
  virtual void prepare(const MicroBatch& /*batch*/) const {}

  // A head that reads only some rows of its input can say which, and the last block then skips work on the others.
  struct Picks {
    int64_t most = 0;  // rows that it reads, or 0 if it reads all
    Tensor offsets{};  // [rows + 1, 1] int32, which rise after each row that it reads
  };
  virtual bool may_pick_rows() const { return false; }
  // From batch.prepared, whose tensors may have no memory yet.
  virtual Picks picks(const MicroBatch& /*batch*/) const { return {}; }
};

inline const Head* as_head(const Unit& unit) { return dynamic_cast<const Head*>(&unit); }

// The rows of one of its parameters as a unit sees them, with any padding. `slot` counts within the unit.
int64_t rows_seen(const Model& model, const Unit& unit, size_t slot);

}  // namespace shardwise
