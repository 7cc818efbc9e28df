// An optimizer: the state that it keeps for each weight, and how it updates a slice of weights. shardwise shards that
// state, moves it between the device, the host and the disk, and saves it in checkpoints.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

// An array that the optimizer keeps beside the master weights. It starts as zeros.
struct OptimizerState {
  std::string name{};        // in a checkpoint
  DType type = DType::fp32;  // fp32, bf16, fp16 or byte
  int64_t block = 1;         // It has one value for this many consecutive weights of a parameter. This must divide 64.
};

// The elements of one parameter that lie in a slice.
struct ParameterRun {
  const Parameter* parameter = nullptr;
  int index = 0;       // of the parameter in the model
  int64_t first = 0;   // the parameter's element at which the run starts
  int64_t offset = 0;  // where the run starts in the slice
  int64_t count = 0;
  int64_t padded_count = 0;  // with the zeros that follow the parameter, which must stay zero
};

// What a step has found out about its gradient.
struct GradientVerdict {
  float factor = 0;  // undoes the loss scale, and clips
  int32_t skip = 0;  // 1 if the gradient is not finite, or the step has no targets
};

// A slice of the weights that this rank updates. Every tensor is one row. A slice may start and end within a parameter,
// so an update must treat each weight, or each block of them, on its own. A MatrixRule sees whole matrices.
struct UpdateSlice {
  Tensor master{};               // the weights, in the optimizer's precision
  Tensor gradient{};             // of the same type
  std::vector<Tensor> states{};  // in the order of Optimizer::states()
  std::span<const ParameterRun> runs{};
  double learning_rate = 0;
  int64_t update = 1;  // counts from 1, without skipped steps
};

// What a fused update needs beside its slice.
struct FusedUpdate {
  LayerKernels& kernels;             // of the device or the host, wherever the slice lies
  const GradientVerdict* verdict{};  // in that same memory
  Tensor weights{};           // if present, it must get the master weights in its own type, even on a skipped step
  uint64_t rounding_key = 0;  // for stochastic rounding. Each step has its own
};

// Adds the ops of one bucket's update to a step's plan. A call may be made on any of shardwise's threads.
class UpdateOps {
 public:
  virtual ~UpdateOps() = default;

  // For a plain loop. The slice is in host memory, and state that lives on the device is brought there and back. The
  // master weights and the gradient are fp32, and the gradient is unscaled and clipped. A skipped step makes no call.
  virtual void on_host(std::function<void(const UpdateSlice&)> call) = 0;
  // For a kernel that does all of that itself in one pass, wherever the state lives.
  virtual void fused(std::function<void(const UpdateSlice&, const FusedUpdate&)> call) = 0;
};

// The part of an optimizer that needs whole matrices, as Muon does. Each rank makes an update direction from its slices
// of the gradient. Each matrix's direction then goes to one rank, which transforms it on its device, and comes back to
// be applied. A fused parameter counts as its parts, and one of three dimensions as a stack of matrices.
class MatrixRule {
 public:
  virtual ~MatrixRule() = default;

  // These parameters get buckets of their own, which Optimizer::write_ops does not update.
  virtual bool takes(const Parameter& parameter) const = 0;

  // The slice has no master weights. FusedUpdate::weights must get the direction, and zeros on a skipped step.
  virtual void begin(const UpdateSlice& slice, const FusedUpdate& fused) const = 0;
  // In place. `type` is the run's precision. Without kernels, it only takes from `scratch` what it would need.
  virtual void transform(LayerKernels* kernels, const Tensor& direction, DType type, Carver& scratch) const = 0;
  virtual double flops(int64_t rows, int64_t columns) const = 0;
  // The slice has no states, and its gradient is the transformed direction.
  virtual void finish(const UpdateSlice& slice, const FusedUpdate& fused) const = 0;
};

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // A run resumes only under the name that it began with.
  virtual std::string name() const = 0;
  // For a bucket with these parameters. `type` is what the config asks of the state: bf16 with
  // bf16.bf16_optimizer_states, and otherwise fp32.
  virtual std::vector<OptimizerState> states(std::span<const Parameter* const> parameters, DType type) const = 0;
  virtual void write_ops(UpdateOps& ops) const = 0;
  virtual const MatrixRule* matrix_rule() const { return nullptr; }
};

}  // namespace shardwise
