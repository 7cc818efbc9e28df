#include "launch/run/kernel_checks.h"

#include "runtime/check/shape_check.h"
#include "runtime/cuda/workspace.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr const char* check_variable = "SHARDWISE_KERNEL_CHECK";

void judge_findings(const std::function<std::vector<Finding>()>& check, const char* reference,
                    Communicator& communicator, const Reporter& reporter) {
  std::string differences;
  fail_together(communicator, [&] {
    const std::string mode = environment(check_variable);
    if (!mode.empty() && mode != "warn")
      refuse("{} is {}, but it must be warn, or not be set.", check_variable, shown(mode));
    for (const Finding& finding : check()) {
      if (finding.passed()) continue;
      differences += fmt::format("the GPU's result differs from {} by {:.1e}, where {:.1e} is allowed, in: {}.\n",
                                 reference, finding.error, finding.limit, finding.name);
    }
    if (differences.empty() || mode == "warn") return;
    throw std::runtime_error(fmt::format(
        "{}Nothing was trained. Run `shardwise selftest`, and put its table and these lines into a bug report.\n"
        "If you know the difference to be harmless, set {}=warn in the environment.",
        differences, check_variable));
  });
  if (const std::string first = first_text(communicator, differences); !first.empty())
    reporter.warning(fmt::format("{}The run goes on, since {} is warn.", first, check_variable));
}

}  // namespace

void compare_with_cpu(const BackEnd& back_end, const RunSpec& spec, Communicator& communicator,
                      const Reporter& reporter) {
  const Strategy& strategy = spec.stated_strategy;
  CheckedKernels which{{spec.model.tuned.largest_attention().head_size}, strategy.precision.tf32};
  for (const auto& unit : spec.model.tuned.units) {
    which.experts = which.experts || unit->traits().has_experts;
    which.delta_head_size = std::max(which.delta_head_size, unit->traits().delta_head_size);
  }
  judge_findings([&] { return back_end.check_kernels(strategy.precision.type, which); }, "the CPU's", communicator,
                 reporter);
}

void compare_at_real_shapes(const BackEnd& back_end, const Job& job, const Forecast& forecast,
                            Communicator& communicator, const Reporter& reporter) {
  const Strategy& strategy = job.strategy;
  const int64_t most_bytes = std::max(forecast.memory[Space::device].arena_bytes, gpu_reserve_bytes / 2);
  const auto products = [&] {
    return check_model_products(back_end.device(), cuda::workspace_bytes({}), job.model, strategy.precision.type,
                                strategy.micro_batch_tokens(), strategy.kernel_choices(), most_bytes);
  };
  judge_findings(products, "the plain kernel's", communicator, reporter);
  if (strategy.attention_kernel != AttentionKernel::cudnn) return;
  const auto attention = [&] {
    return check_cudnn_attention(back_end.device(), job.workspace_bytes, job.model, kernel_needs(job.model, strategy),
                                 most_bytes);
  };
  judge_findings(attention, "our own kernel's", communicator, reporter);
}

}  // namespace shardwise
