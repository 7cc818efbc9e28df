#include "bench/timed_kernels.h"

#include <ctime>
#include <utility>

#include "runtime/cpu/cpu_device.h"

namespace shardwise {
namespace {

double thread_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

// A tensor that is read and written is named twice.
Spent moving(std::initializer_list<Tensor> tensors, double flops = 0) {
  Spent spent{.flops = flops};
  for (const Tensor& tensor : tensors) spent.bytes += tensor ? static_cast<double>(tensor.bytes()) : 0;
  return spent;
}

// Of one product over the causal half.
double attention_flops(const Attention& attention, const Tensor& out) {
  double flops = 0;
  for (size_t row = 1; row < attention.row_offsets.size(); ++row) {
    const int64_t length = attention.row_offsets[row] - attention.row_offsets[row - 1];
    flops += static_cast<double>(length * length * out.columns);
  }
  return flops;
}

// Runs a kernel, and books its time under its kind.
using Timer = std::function<void(const char* kind, Spent spent, const std::function<void()>& kernel)>;

class TimedKernels final : public Kernels, ExpertKernels, DeltaNetKernels {
 public:
  TimedKernels(Kernels& kernels, Timer timer, int64_t vocabulary)
      : kernels_(kernels), timer_(std::move(timer)), vocabulary_(round_up(vocabulary, 64)) {}

  void use_workspace(const Tensor& workspace) override { kernels_.use_workspace(workspace); }
  void choose(const KernelChoices& choices) override { kernels_.choose(choices); }

  void copy(const Tensor& to, const Tensor& from) override {
    time("copies", moving({to, from}), &Kernels::copy, to, from);
  }
  void dequantize(const Tensor& out, const Tensor& blocks) override {
    time("NF4", moving({out, blocks}), &Kernels::dequantize, out, blocks);
  }
  void round_stochastically(const Tensor& to, const Tensor& from, const RoundingNoise& noise) override {
    time("gradient sums and norm", moving({to, from}), &Kernels::round_stochastically, to, from, noise);
  }
  void set_byte(uint8_t* to, uint8_t value) override { kernels_.set_byte(to, value); }
  void zero(const Tensor& tensor) override {
    if (tensor.elements() > 0) time("clearing gradients", moving({tensor}), &Kernels::zero, tensor);
  }
  void convert(const Tensor& to, const Tensor& from) override {
    time("copies", moving({to, from}), &Kernels::convert, to, from);
  }

  void transpose(const Tensor& to, const Tensor& from, bool accumulate) override {
    time("copies", moving({to, from}), &Kernels::transpose, to, from, accumulate);
  }

  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product) override {
    const int64_t depth = product.transpose_a ? a.rows : a.columns;
    const bool of_head = out.rows == vocabulary_ || out.columns == vocabulary_ || depth == vocabulary_;
    const char* of_block = product.transpose_a ? "matmul: weight gradients" : "matmul: outputs and input gradients";
    time(of_head ? "matmul: the head" : of_block,
         moving({out, a, b, product.accumulate ? out : product.residual},
                2 * static_cast<double>(out.elements() * depth)),
         &Kernels::matmul, out, a, b, product);
  }
  void matmul_with_dropout(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                           Dropped dropped, const Dropout& dropout, const Tensor& spare) override {
    // A CPU takes the dropout in a pass of its own, which is then timed as such.
    if (kernels_.gpu_stream() == nullptr)
      return Kernels::matmul_with_dropout(out, a, b, product, dropped, dropout, spare);
    time("matmul: LoRA's A, with its dropout", moving({out, a, b, product.residual}), &Kernels::matmul_with_dropout,
         out, a, b, product, dropped, dropout, spare);
  }
  void add_column_sums(const Tensor& sums, const Tensor& matrix) override {
    time("bias gradients", moving({matrix}), &Kernels::add_column_sums, sums, matrix);
  }

  void embed(const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) override {
    time("embeddings", moving({out, out}), &Kernels::embed, out, table, ids, accumulate);
  }
  void embed_backward(const Tensor& table_gradient, const Tensor& ids, const Tensor& out_gradient,
                      int32_t skipped) override {
    time("embeddings", moving({out_gradient, out_gradient, out_gradient}), &Kernels::embed_backward, table_gradient,
         ids, out_gradient, skipped);
  }

  void layer_norm(const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                  float epsilon) override {
    time("norms", moving({out, in}), &Kernels::layer_norm, out, statistics, in, norm, epsilon);
  }
  void layer_norm_backward(const Tensor& in_gradient, const Norm& gradients, const Tensor& out_gradient,
                           const Tensor& in, const Tensor& statistics, const Tensor& weight,
                           const Tensor& residual_gradient, const NormColumnSums& column_sums) override {
    time("norms", moving({in_gradient, out_gradient, in, residual_gradient}), &Kernels::layer_norm_backward,
         in_gradient, gradients, out_gradient, in, statistics, weight, residual_gradient, column_sums);
  }

  void activate(const Tensor& out, const Tensor& in, Activation activation) override {
    time("activations", moving({out, in}), &Kernels::activate, out, in, activation);
  }
  void activate_backward(const Tensor& gradient, const Tensor& in, Activation activation, const Tensor& out,
                         const Tensor& column_sums) override {
    time("activations", moving({gradient, gradient, in, out}), &Kernels::activate_backward, gradient, in, activation,
         out, column_sums);
  }
  void gate(const Tensor& out, const GatePair& in, Activation activation) override {
    time("activations", moving({out, in.a, in.b}), &Kernels::gate, out, in, activation);
  }
  void gate_backward(const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in, Activation activation,
                     const Tensor& out, const Tensor& column_sums) override {
    time("activations", moving({in_gradient.a, in_gradient.b, out_gradient, in.a, in.b, out}), &Kernels::gate_backward,
         in_gradient, out_gradient, in, activation, out, column_sums);
  }

  void rotate(const Tensor& out, const Tensor& in, const Rope& rope, bool backward) override {
    time("RoPE", moving({out, in}), &Kernels::rotate, out, in, rope, backward);
  }
  void dropout_add(const Tensor& out, const Tensor& in, const Tensor& residual, const Dropout& dropout,
                   const Tensor& column_sums) override {
    time("dropout", moving({out, in, residual}), &Kernels::dropout_add, out, in, residual, dropout, column_sums);
  }

  void attend(const Tensor& out, const Tensor& logsumexp, const Tensor& qkv, const Attention& attention) override {
    time("attention, forward", moving({out, qkv}, 2 * attention_flops(attention, out)), &Kernels::attend, out,
         logsumexp, qkv, attention);
  }
  void attend_backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                       const Tensor& logsumexp, const Tensor& qkv, const Attention& attention,
                       const Tensor& column_sums) override {
    time("attention, backward", moving({qkv_gradient, out_gradient, out, qkv}, 4 * attention_flops(attention, out)),
         &Kernels::attend_backward, qkv_gradient, out_gradient, out, logsumexp, qkv, attention, column_sums);
  }

  void cross_entropy(const Tensor& losses, const Tensor& gradient, const Tensor& logits, const Tensor& targets,
                     float weight, const Tensor& token_weights) override {
    time("cross-entropy", moving({gradient, logits}), &Kernels::cross_entropy, losses, gradient, logits, targets,
         weight, token_weights);
  }

  void sum_rows(const Tensor& out, const Tensor& in, const RowSums& sums) override {
    time("sums of rows", moving({out, in}), &Kernels::sum_rows, out, in, sums);
  }
  void score_samples(const SampleScores& tensors, const SampleLoss& loss) override {
    time("cross-entropy", {}, &Kernels::score_samples, tensors, loss);
  }

  void add_sum(ExactSum* total, const Tensor& values) override {
    time("cross-entropy", moving({values}), &Kernels::add_sum, total, values);
  }
  void add_squares(ExactSum* total, const Tensor& values) override {
    time("gradient sums and norm", moving({values}), &Kernels::add_squares, total, values);
  }
  void sum_parts(const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row, bool accumulate) override {
    time("gradient sums and norm", moving({sum, parts, accumulate ? sum : Tensor{}}), &Kernels::sum_parts, sum, parts,
         own, own_row, accumulate);
  }

  void add_totals(const Tensor& sum, const Tensor& ranks) override {
    time("gradient sums and norm", {}, &Kernels::add_totals, sum, ranks);
  }
  void finalize_step(const Tensor& result, const Tensor& ranks, const GradientScaling& scaling) override {
    time("gradient sums and norm", {}, &Kernels::finalize_step, result, ranks, scaling);
  }
  void adamw(const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict) override {
    time("AdamW", {.bytes = static_cast<double>(7 * slice.master.bytes() + slice.weights.bytes())}, &Kernels::adamw,
         slice, step, verdict);
  }

  void momentum_update(const MomentumSlice& slice, const MomentumStep& step, const GradientVerdict* verdict) override {
    time("momentum", moving({slice.master, slice.master, slice.momentum, slice.momentum, slice.gradient, slice.result}),
         &Kernels::momentum_update, slice, step, verdict);
  }
  void find_unit_factor(GradientVerdict* verdict, const ExactSum* squares) override {
    time("momentum", {}, &Kernels::find_unit_factor, verdict, squares);
  }

  ExpertKernels& experts() override { return *this; }
  DeltaNetKernels& delta_net() override { return *this; }

 private:
  void route(const Routes& routes, const Tensor& logits) override {
    time("routing", moving({logits, routes.probabilities}), &ExpertKernels::route, routes, logits);
  }
  void route_backward(const Tensor& logit_gradient, const Tensor& share_gradient, const Routes& routes,
                      const BalanceGradient& balance) override {
    time("routing", moving({logit_gradient, routes.probabilities}), &ExpertKernels::route_backward, logit_gradient,
         share_gradient, routes, balance);
  }
  void tally(const RouteTally& tally, const Routes& routes) override {
    time("routing", moving({routes.probabilities}), &ExpertKernels::tally, tally, routes);
  }
  void sort(const SortedRoutes& sorted, const Routes& routes) override {
    time("routing", moving({sorted.places}), &ExpertKernels::sort, sorted, routes);
  }
  // A launch for some of the experts has only their rows, which the host does not know. So no FLOPs are booked.
  void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                      const MatmulOptions& product) override {
    time("matmul: experts", moving({product.transpose_a ? out : b}), &ExpertKernels::grouped_matmul, out, a, b, offsets,
         product);
  }
  void combine(const Tensor& out, const Tensor& rows, const Tensor& places, const Tensor& residual) override {
    time("routing", moving({out, rows, residual}), &ExpertKernels::combine, out, rows, places, residual);
  }
  void scale_rows(const Tensor& out, const Tensor& in, const Tensor& factors) override {
    time("routing", moving({out, in}), &ExpertKernels::scale_rows, out, in, factors);
  }
  void scale_rows_backward(const Tensor& in_gradient, const Tensor& factor_gradient, const Tensor& out_gradient,
                           const Tensor& in, const Tensor& factors) override {
    time("routing", moving({in_gradient, out_gradient, in}), &ExpertKernels::scale_rows_backward, in_gradient,
         factor_gradient, out_gradient, in, factors);
  }

  void convolve(const Tensor& out, const Tensor& in, const Tensor& taps, const Tensor& positions,
                bool backward) override {
    time("DeltaNet's convolution", moving({out, in}), &DeltaNetKernels::convolve, out, in, taps, positions, backward);
  }
  void tap_gradient(const Tensor& gradient, const Tensor& out_gradient, const Tensor& in,
                    const Tensor& positions) override {
    time("DeltaNet's convolution", moving({out_gradient, in}), &DeltaNetKernels::tap_gradient, gradient, out_gradient,
         in, positions);
  }
  void delta_rule(const Tensor& out, const DeltaRule& rule, const Tensor& carried) override {
    time("delta rule, forward", moving({out, rule.qkv, rule.states}), &DeltaNetKernels::delta_rule, out, rule, carried);
  }
  void delta_rule_backward(const DeltaGradients& gradients, const Tensor& out_gradient,
                           const DeltaRule& rule) override {
    time("delta rule, backward", moving({gradients.qkv, out_gradient, rule.qkv, rule.states}),
         &DeltaNetKernels::delta_rule_backward, gradients, out_gradient, rule);
  }

  template <class Owner, class... Parameters, class... Arguments>
  void time(const char* kind, Spent spent, void (Owner::*kernel)(Parameters...), const Arguments&... arguments) {
    timer_(kind, spent, [&] { (timed<Owner>().*kernel)(arguments...); });
  }
  template <class Owner>
  Owner& timed() {
    if constexpr (std::is_same_v<Owner, ExpertKernels>) {
      return kernels_.experts();
    } else if constexpr (std::is_same_v<Owner, DeltaNetKernels>) {
      return kernels_.delta_net();
    } else {
      return kernels_;
    }
  }

  Kernels& kernels_;
  Timer timer_;
  int64_t vocabulary_;  // as the head pads it
};

// Passes everything on but launch().
class TimedDevice : public Device {
 public:
  TimedDevice(std::unique_ptr<Device> device, Ledger& ledger, int64_t vocabulary)
      : device_(std::move(device)), ledger_(ledger), vocabulary_(vocabulary) {}

  void launch_on_host(Stream stream, std::function<void(Kernels&)> work) override {
    device_->launch_on_host(stream, std::move(work));
  }
  Arena allocate(Space space, int64_t bytes) override { return device_->allocate(space, bytes); }
  void record(Stream stream, int event) override { device_->record(stream, event); }
  void wait(Stream stream, int event) override { device_->wait(stream, event); }
  void synchronize(int event) override { device_->synchronize(event); }
  void synchronize() override { device_->synchronize(); }
  void stamp(Stream stream) override { device_->stamp(stream); }
  std::vector<double> take_stamps() override { return device_->take_stamps(); }
  int64_t optimizer_launches() const override { return device_->optimizer_launches(); }

 protected:
  std::unique_ptr<Device> device_;
  Ledger& ledger_;
  int64_t vocabulary_;
};

class TimedCpu final : public TimedDevice {
 public:
  using TimedDevice::TimedDevice;

  void launch(Stream stream, std::function<void(Kernels&)> work) override {
    device_->launch(stream, [this, stream, work = std::move(work)](Kernels& kernels) {
      double in_kernels = 0;
      const auto timer = [&](const char* kind, Spent spent, const std::function<void()>& kernel) {
        const double start = thread_seconds();
        kernel();
        in_kernels += spent.seconds = thread_seconds() - start;
        ledger_.add(kind, spent);
      };
      TimedKernels timed(kernels, timer, vocabulary_);
      const double start = thread_seconds();
      work(timed);
      if (stream == Stream::comm) ledger_.add("collectives", {thread_seconds() - start - in_kernels});
    });
  }
};

// A GPU runs the work of a launch at once, on the launching thread, so that can stamp the time around each kernel.
class TimedGpu final : public TimedDevice {
 public:
  using TimedDevice::synchronize;
  using TimedDevice::TimedDevice;

  void launch(Stream stream, std::function<void(Kernels&)> work) override {
    if (stream != Stream::compute) return device_->launch(stream, std::move(work));
    const auto timer = [&](const char* kind, Spent spent, const std::function<void()>& kernel) {
      stamp(stream);
      kernel();
      stamp(stream);
      stamped_.emplace_back(kind, spent);
    };
    device_->launch(stream, [&](Kernels& kernels) {
      TimedKernels timed(kernels, timer, vocabulary_);
      work(timed);
    });
  }

  void synchronize() override {
    const std::vector<double> stamps = take_stamps();
    for (size_t index = 0; index < stamped_.size(); ++index) {
      auto& [kind, spent] = stamped_[index];
      spent.seconds = stamps[2 * index + 1] - stamps[2 * index];
      ledger_.add(kind, spent);
    }
    stamped_.clear();
  }

 private:
  std::vector<std::pair<const char*, Spent>> stamped_;
};

}  // namespace

void Ledger::add(const std::string& kind, const Spent& spent) {
  const std::lock_guard lock(mutex_);
  Spent& total = kinds_[kind];
  total = {total.seconds + spent.seconds, total.flops + spent.flops, total.bytes + spent.bytes};
}

std::map<std::string, Spent> Ledger::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(kinds_, {});
}

std::unique_ptr<Device> make_timed_device(Ledger& ledger, int64_t vocabulary) {
  return std::make_unique<TimedCpu>(make_cpu_device(1), ledger, vocabulary);
}

std::unique_ptr<Device> make_timed_gpu(std::unique_ptr<Device> gpu, Ledger& ledger, int64_t vocabulary) {
  return std::make_unique<TimedGpu>(std::move(gpu), ledger, vocabulary);
}

}  // namespace shardwise
