#include "runtime/check/kernel_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/check/checks.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/numerics/moment_codes.h"
#include "runtime/numerics/nf4.h"

namespace shardwise {
namespace {

constexpr int64_t width = 136;
constexpr int64_t heads = 2;

Tensor ids_below(KernelHarness& harness, int32_t limit) {
  std::vector<int32_t> ids(checked_tokens);
  for (int32_t token = 0; token < checked_tokens; ++token) ids[token] = token * token % limit;
  return harness.raw(DType::int32, ids);
}

Dropout dropout_on(KernelHarness& harness) { return {0.2F, 3, harness.raw(DType::uint64, noise_keys(checked_tokens))}; }

Results conversions(KernelHarness& harness, DType type) {
  const Tensor from = harness.random(DType::fp32, 3, width + 1);
  const Tensor to = harness.empty(type, 3, width + 1);
  const Tensor back = harness.empty(DType::fp32, 3, width + 1);
  const Tensor copy = harness.empty(type, 3, width + 1);
  harness.run([&](Kernels& kernels) {
    kernels.convert(to, from);
    kernels.zero(to.column_range(5, 9));
    kernels.convert(back, to);
    kernels.copy(copy, to);
  });
  return results(harness, {back, copy});
}

// A linear layer, forward and backward.
template <KernelChoices choices, int64_t rows = checked_tokens, int64_t inputs = width, int64_t outputs = 72>
Results products(KernelHarness& harness, DType type) {
  const Tensor in = harness.random(type, rows, inputs);
  const Tensor weight = harness.random(type, inputs, outputs);
  const Tensor bias = harness.random(type, 1, outputs);
  const Tensor out_gradient = harness.random(type, rows, outputs);
  const Tensor out = harness.empty(type, rows, outputs);
  const Tensor residual = harness.random(type, rows, outputs, 10);
  const Tensor with_residual = harness.empty(type, rows, outputs);
  const Tensor in_gradient = harness.empty(type, rows, inputs);
  const Tensor weight_gradient = harness.random(DType::fp32, inputs, outputs);
  const Tensor bias_gradient = harness.random(DType::fp32, 1, outputs);
  harness.run([&](Kernels& kernels) {
    kernels.choose(choices);
    kernels.matmul(out, in, weight, {.bias = bias});
    kernels.matmul(with_residual, in, weight, {.bias = bias, .residual = residual});
    kernels.matmul(in_gradient, out_gradient, weight, {.transpose_b = true});
    kernels.matmul(weight_gradient, in, out_gradient, {.transpose_a = true, .accumulate = true});
    kernels.add_column_sums(bias_gradient, out_gradient);
  });
  return results(harness, {out, with_residual, in_gradient, weight_gradient, bias_gradient});
}

// A LoRA branch: a narrow, scaled product, and a wide one that is added to in place.
Results adapter_products(KernelHarness& harness, DType type) {
  constexpr int64_t rank = 16;
  const Tensor in = harness.random(type, checked_tokens, width);
  const Tensor down = harness.random(type, rank, width);
  const Tensor narrow = harness.empty(type, checked_tokens, rank);
  const Tensor given = harness.random(type, checked_tokens, rank);
  const Tensor out = harness.random(type, checked_tokens, width, 4);
  harness.run([&](Kernels& kernels) {
    kernels.matmul(narrow, in, down, {.transpose_b = true, .scale = 0.3F});
    kernels.matmul(out, given, down, {.residual = out});
  });
  return results(harness, {narrow, out});
}

Results dropped_products(KernelHarness& harness, DType type) {
  constexpr int64_t rank = 24;
  const Tensor in = harness.random(type, checked_tokens, width);
  const Tensor down = harness.random(type, rank, width);
  const Tensor narrow = harness.empty(type, checked_tokens, rank);
  const Tensor given = harness.random(type, checked_tokens, rank);
  const Tensor down_gradient = harness.random(DType::fp32, rank, width);
  const Tensor in_gradient = harness.empty(type, checked_tokens, width);
  const Dropout mask{0.5F, 3, harness.raw(DType::uint64, noise_keys(checked_tokens))};  // its scale rounds nothing
  harness.run([&](Kernels& kernels) {
    kernels.matmul_with_dropout(narrow, in, down, {.transpose_b = true, .scale = 0.3F}, Dropped::a, mask, in_gradient);
    kernels.matmul_with_dropout(down_gradient, given, in, {.transpose_a = true, .accumulate = true}, Dropped::b, mask,
                                in_gradient);
    kernels.matmul_with_dropout(in_gradient, given, down, {.residual = in}, Dropped::product, mask, {});
  });
  return results(harness, {narrow, down_gradient, in_gradient});
}

Results dequantization(KernelHarness& harness, DType type) {
  std::vector<float> values(checked_tokens * width);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i)) * static_cast<float>(i);
  std::vector<Nf4Block> packed(nf4_blocks(std::ssize(values)));
  quantize_nf4(packed, values);
  const Tensor blocks = harness.raw(DType::byte, packed);
  const Tensor out = harness.empty(type, checked_tokens, width);
  harness.run([&](Kernels& kernels) { kernels.dequantize(out, blocks); });
  return results(harness, {out});
}

// A language head's: fp32 logits, and their gradient in the model's type within the same rows. The gradient of the
// states is small and sums over the vocabulary, which makes a GPU split the sum among its blocks.
Results head_products(KernelHarness& harness, DType type) {
  constexpr int64_t rows = 16;
  constexpr int64_t head_width = 24;
  constexpr int64_t vocabulary = 4160;
  const Tensor states = harness.random(type, rows, head_width);
  const Tensor table = harness.random(type, vocabulary, head_width);
  const Tensor logits = harness.empty(DType::fp32, rows, vocabulary);
  const Tensor gradients = harness.random(type, rows, vocabulary * 4 / size_of(type)).column_range(0, vocabulary);
  const Tensor table_gradient = harness.empty(DType::fp32, vocabulary, head_width);
  const Tensor state_gradient = harness.empty(type, rows, head_width);
  harness.run([&](Kernels& kernels) {
    kernels.matmul(logits, states, table, {.transpose_b = true});
    kernels.matmul(table_gradient, gradients, states, {.transpose_a = true});
    kernels.matmul(state_gradient, gradients, table, {});
  });
  return results(harness, {logits, table_gradient, state_gradient});
}

template <int32_t entries>
Results embeddings(KernelHarness& harness, DType type) {
  const Tensor table = harness.random(type, entries, width);
  const Tensor ids = ids_below(harness, entries);
  const Tensor out = harness.random(type, checked_tokens, width);
  const Tensor gradient = harness.random(DType::fp32, entries, width);
  harness.run([&](Kernels& kernels) {
    kernels.embed_backward(gradient, ids, out);
    kernels.embed(out, table, ids, /*accumulate=*/true);
  });
  return results(harness, {out, gradient});
}

template <bool rms>
Results layer_norm(KernelHarness& harness, DType type) {
  const Tensor in = harness.random(type, checked_tokens, width, 2, 1);
  constexpr float offset = rms ? 1 : 0;
  const Norm norm{harness.random(type, 1, width), rms ? Tensor{} : harness.random(type, 1, width), !rms, offset};
  const Norm gradients{harness.random(DType::fp32, 1, width), rms ? Tensor{} : harness.random(DType::fp32, 1, width),
                       !rms, offset};
  const Tensor out = harness.empty(type, checked_tokens, width);
  const Tensor statistics = harness.empty(DType::fp32, checked_tokens, 2);
  const Tensor out_gradient = harness.random(type, checked_tokens, width);
  const Tensor residual = harness.random(type, checked_tokens, width);
  const NormColumnSums sums{harness.random(DType::fp32, 1, width), harness.random(DType::fp32, 1, width)};
  harness.run([&](Kernels& kernels) {
    kernels.layer_norm(out, statistics, in, norm, 1e-5F);
    kernels.layer_norm_backward(residual, gradients, out_gradient, in, statistics, norm.weight, residual, sums);
  });
  return results(harness,
                 {out, residual, gradients.weight, gradients.bias, sums.of_in_gradient, sums.of_residual_gradient});
}

Results activations(KernelHarness& harness, DType type) {
  Results all;
  for (const Activation activation : {Activation::gelu_tanh, Activation::gelu_erf, Activation::relu, Activation::silu,
                                      Activation::tanh, Activation::sigmoid}) {
    const Tensor in = harness.random(type, 9, width, 2);
    const Tensor out = harness.empty(type, 9, width);
    const Tensor gradient = harness.random(type, 9, width);
    const Tensor gated = harness.empty(type, 9, width / 2);
    const Tensor gate_gradient = harness.empty(type, 9, width);
    const Tensor rebuilt = harness.empty(type, 9, width + width / 2);
    const Tensor sums = harness.random(DType::fp32, 1, width);
    harness.run([&](Kernels& kernels) {
      kernels.gate(gated, in, activation);
      kernels.gate_backward(gate_gradient, gradient.column_range(0, width / 2), in, activation,
                            rebuilt.column_range(width, width / 2));
      kernels.activate(out, in, activation);
      kernels.activate_backward(gradient, in, activation, rebuilt.column_range(0, width),
                                activation == Activation::gelu_tanh ? sums : Tensor{});
    });
    all.insert(all.end(), {harness.values(out), harness.values(gradient), harness.values(gated),
                           harness.values(gate_gradient), harness.values(rebuilt), harness.values(sums)});
  }
  return all;
}

Results rope(KernelHarness& harness, DType type) {
  std::vector<float> frequencies(16);
  for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] = std::exp2(-static_cast<float>(j));
  const Rope setting{ids_below(harness, 5000), frequencies};
  const Tensor in = harness.random(type, checked_tokens, 5 * 32);
  const Tensor out = harness.empty(type, checked_tokens, in.columns);
  const Tensor partly = harness.random(type, checked_tokens, in.columns);
  harness.run([&](Kernels& kernels) {
    kernels.rotate(out, in, setting, /*backward=*/false);
    kernels.rotate(in, in, setting, /*backward=*/true);
    kernels.rotate(partly, partly, {setting.positions, setting.frequencies.first(5), 1.25F, /*head_size=*/32},
                   /*backward=*/false);
  });
  return results(harness, {out, in, partly});
}

Results dropout(KernelHarness& harness, DType type) {
  const Tensor in = harness.random(type, checked_tokens, width);
  const Tensor residual = harness.random(type, checked_tokens, width);
  Dropout mask = dropout_on(harness);
  mask.scale = 0.7F;
  harness.run([&](Kernels& kernels) { kernels.dropout_add(in, in, residual, mask); });
  return results(harness, {in});
}

Results attention(KernelHarness& harness, DType type, int64_t size, bool causal) {
  const Attention setting{checked_rows,
                          heads,
                          1 / std::sqrt(static_cast<float>(size)),
                          dropout_on(harness),
                          /*group=*/2,
                          /*window=*/causal ? 66 : 0,
                          causal};
  const Tensor qkv = harness.random(type, checked_tokens, (heads + 2) * size);
  const Tensor out_gradient = harness.random(type, checked_tokens, heads * size);
  const Tensor out = harness.empty(type, checked_tokens, heads * size);
  const Tensor logsumexp = harness.empty(DType::fp32, checked_tokens, heads);
  const Tensor qkv_gradient = harness.empty(type, checked_tokens, qkv.columns);
  const Tensor sums = harness.random(DType::fp32, 1, qkv.columns);
  harness.run([&](Kernels& kernels) {
    kernels.attend(out, logsumexp, qkv, setting);
    kernels.attend_backward(qkv_gradient, out_gradient, out, logsumexp, qkv, setting, causal ? sums : Tensor{});
  });
  return results(harness, {out, logsumexp, qkv_gradient, sums});
}

Results cross_entropy(KernelHarness& harness, DType type) {
  constexpr int32_t classes = 4201;
  const Tensor logits = harness.random(DType::fp32, 3, classes, 3);
  const Tensor targets = harness.raw(DType::int32, std::vector{classes - 1, no_target, 7});
  const Tensor token_weights = harness.random(DType::fp32, 3, 1);
  const Tensor gradient = harness.empty(type, 3, classes);
  const Tensor losses = harness.empty(DType::fp32, 3, 1);
  harness.run([&](Kernels& kernels) {
    kernels.cross_entropy(losses, logits.narrowed(type), logits, targets, 2, token_weights);
    kernels.convert(gradient, logits.narrowed(type));
  });
  return results(harness, {losses, gradient});
}

// The second update reads the codes of the first.
Results coded_update(KernelHarness& harness, DType type) {
  constexpr int64_t length = 65 * moment_block;
  const auto zeros = [&](DType its_type, int64_t count) {
    const Tensor tensor = harness.empty(its_type, 1, count);
    harness.run([&](Kernels& kernels) { kernels.zero(tensor); });
    return tensor;
  };
  const AdamSlice slice{harness.random(DType::bf16, 1, length),
                        zeros(DType::byte, length),
                        zeros(DType::byte, length),
                        harness.random(DType::bf16, 1, length),
                        harness.empty(type, 1, length),
                        length,
                        {child_key(1, 2), 64},
                        zeros(DType::bf16, length / moment_block),
                        zeros(DType::bf16, length / moment_block)};
  const Tensor verdicts =
      harness.raw(DType::byte, std::vector{GradientVerdict{.factor = 0.5F}, GradientVerdict{.factor = -3}});
  harness.run([&](Kernels& kernels) {
    for (const int update : {0, 1})
      kernels.adamw(slice, {0.1, 0.9, 0.95, 1e-8, 0.1, 0.2, 0.1}, verdicts.row<GradientVerdict>() + update);
  });
  Results all = results(harness, {slice.master, slice.weights, slice.exp_avg_scales, slice.exp_avg_sq_scales});
  for (const Tensor& codes : {slice.exp_avg, slice.exp_avg_sq}) {
    const std::vector<uint8_t> bytes = harness.download<uint8_t>(codes);
    all.emplace_back(bytes.begin(), bytes.end());
  }
  return all;
}

Results momentum_updates(KernelHarness& harness, DType type) {
  constexpr int64_t length = 1027;
  const MomentumSlice slice{harness.random(DType::bf16, 1, length),
                            harness.random(DType::bf16, 1, length),
                            harness.random(DType::fp32, 1, length),
                            harness.empty(type, 1, length),
                            {child_key(1, 2), 5}};
  const Tensor direction = harness.empty(type, 1, length);
  const Tensor squares = harness.raw(DType::byte, std::vector{ExactSum{}});
  const Tensor verdict = harness.raw(DType::byte, std::vector{GradientVerdict{}});
  harness.run([&](Kernels& kernels) {
    kernels.add_squares(squares.row<ExactSum>(), slice.gradient);
    kernels.find_unit_factor(verdict.row<GradientVerdict>(), squares.row<ExactSum>());
    kernels.momentum_update(slice, {0.01F, 0.9F, 4, 0.8F, 3, 0.1F, 0.05F, /*takes_sign=*/true},
                            verdict.row<GradientVerdict>());
    kernels.momentum_update({{}, slice.momentum, slice.gradient, direction}, {0, 0.9F, 4, 0.8F, 3},
                            verdict.row<GradientVerdict>());
  });
  return results(harness, {slice.master, slice.momentum, slice.result, direction});
}

Results row_sums(KernelHarness& harness, DType type) {
  const Tensor in = harness.random(type, 6, 37);
  const RowSums sums{harness.raw(DType::int32, std::vector{0, 3, 3, 4}),
                     harness.raw(DType::int32, std::vector{5, 0, 2, 5}), harness.random(DType::fp32, 6, 1)};
  const Tensor out = harness.empty(type, 3, 37);
  harness.run([&](Kernels& kernels) {
    kernels.sum_rows(out, in, sums);
    kernels.sum_rows(in, in, {.factors = sums.factors});
  });
  return results(harness, {out, in});
}

Results sample_losses(KernelHarness& harness, DType /*type*/) {
  using enum SampleLoss::Kind;
  constexpr int64_t rows = 70;
  std::vector<float> known(2 * rows, 1);
  for (int64_t row = 0; row < rows; ++row) known[2 * row] = static_cast<float>(row % 3);
  const Tensor facts = harness.filled(DType::fp32, rows, known);
  Results all;
  for (const SampleLoss::Kind kind : {preference, reward, classification, regression}) {
    const SampleLoss loss{kind, 0.5F, 1, 0.5F, 0.25F, 0.125F, 2, 0.75F};
    const int64_t classes = kind == classification ? 3 : 1;
    const SampleScores tensors{harness.random(DType::fp32, most_sample_terms, rows / loss.rows_per_sample()),
                               harness.empty(DType::fp32, rows, classes), harness.random(DType::fp32, rows, classes, 2),
                               facts};
    harness.run([&](Kernels& kernels) { kernels.score_samples(tensors, loss); });
    std::ranges::move(results(harness, {tensors.terms, tensors.gradient}), std::back_inserter(all));
  }
  return all;
}

// From ranks' parts of a gradient, through its norm, to new weights.
Results update(KernelHarness& harness, DType type) {
  using Totals = WithOneTerm<RankTotals>;
  using Result = WithOneTerm<StepResult>;
  constexpr int64_t length = 4099;
  const Tensor parts = harness.random(type, 3, length);
  const Tensor own = harness.random(type, 1, length);
  const AdamSlice slice{harness.random(DType::fp32, 1, length),
                        harness.random(DType::fp32, 1, length),
                        harness.random(DType::fp32, 1, length, 0.1F, 1),
                        harness.random(DType::fp32, 1, length),
                        harness.empty(type, 1, length),
                        length / 3};
  const Tensor totals = harness.raw(DType::byte, std::vector<Totals>(1)).reshaped(1, sizeof(Totals));
  const Tensor result = harness.empty(DType::byte, 1, sizeof(Result));
  harness.run([&](Kernels& kernels) {
    kernels.sum_parts(slice.gradient, parts, own, 1, /*accumulate=*/true);
    kernels.add_sum(&totals.row<Totals>()->term, slice.exp_avg_sq);
    kernels.add_squares(&totals.row<RankTotals>()->squares, slice.gradient);
    kernels.finalize_step(result, totals, {.loss_scale = 2, .clip_norm = 30});
    kernels.adamw(slice, {0.1, 0.9, 0.95, 1e-8, 0.1, 0.2, 0.1}, &result.row<StepResult>()->verdict);
  });
  Results all = results(harness, {slice.gradient, slice.master, slice.exp_avg, slice.exp_avg_sq, slice.weights});
  const Result judged = harness.download<Result>(result).front();
  all.insert(all.end(), {std::vector{judged.term.value()}, std::vector{judged.norm}});
  return all;
}

// From a gradient in fp32 to new state in bf16. The noise is the same on every device, and so are the bits.
Results small_update(KernelHarness& harness, DType type) {
  constexpr int64_t length = 4099;
  const Tensor sum = harness.random(DType::fp32, 1, length);
  const AdamSlice slice{harness.random(DType::bf16, 1, length),
                        harness.random(DType::bf16, 1, length),
                        harness.random(DType::bf16, 1, length, 0.1F, 1),
                        harness.empty(DType::bf16, 1, length),
                        harness.empty(type, 1, length),
                        length / 3,
                        {child_key(1, 2), 5}};
  const Tensor result = harness.raw(DType::byte, std::vector{GradientVerdict{.factor = 0.5F}});
  harness.run([&](Kernels& kernels) {
    kernels.round_stochastically(slice.gradient, sum, {child_key(3, 4), 7});
    kernels.adamw(slice, {0.1, 0.9, 0.95, 1e-8, 0.1, 0.2, 0.1}, result.row<GradientVerdict>());
  });
  return results(harness, {slice.gradient, slice.master, slice.exp_avg, slice.exp_avg_sq, slice.weights});
}

}  // namespace

std::vector<Finding> check_kernels(Device& device, const WorkspaceSize& workspace_size, DType type,
                                   const CheckedKernels& which) {
  std::vector<Check> checks{{"copies and conversions", 0, conversions},
                            {"matmul", 2, products<KernelChoices{}>},
                            {"matmul with odd strides", 4, products<KernelChoices{}, 19, 21, 2>},
                            {"the plain matmul", 4, products<KernelChoices{.plain_matmul = true}, 19, 21, 9>},
                            {"LoRA's matmul, scaled and in place", 2, adapter_products},
                            {"LoRA's matmul with dropout", 3, dropped_products},
                            {"NF4", 0, dequantization},
                            {"the head's matmul, with a split sum", 2, head_products},
                            {"embeddings", 2, embeddings<23>},
                            {"embeddings in a tiny table", 2, embeddings<2>},
                            {"layer norm", 2, layer_norm<false>},
                            {"RMS norm", 2, layer_norm<true>},
                            {"rope", 2, rope},
                            {"activations and gates", 2, activations},
                            {"dropout", 2, dropout},
                            {"cross-entropy", 2, cross_entropy},
                            {"sums of rows", 2, row_sums},
                            {"the losses of DPO, rewards and classes", 2, sample_losses},
                            {"gradient sums, norm and AdamW", 2, update},
                            {"AdamW on state in bf16", 0, small_update},
                            {"AdamW on state in 8 bits", 0, coded_update},
                            {"the updates of SGD, Lion and Muon", 0, momentum_updates}};
  // TF32 has fp16's mantissa. Both factors lose the rest, and tensor cores may cut it off rather than round.
  if (which.tf32 && type == DType::fp32)
    checks.push_back(
        {"matmul in TF32", 4 * tolerance(DType::fp16) / tolerance(type), products<KernelChoices{.tf32 = true}>});
  KernelNeeds needs{.longest_row = checked_tokens, .heads = heads, .tokens = checked_tokens, .type = type, .group = 2};
  for (const int64_t size : which.head_sizes) {
    if (size == 0) continue;  // a model without attention
    checks.push_back({fmt::format("attention, heads of {}", size), 8, [size](KernelHarness& harness, DType its_type) {
                        Results all = attention(harness, its_type, size, /*causal=*/true);
                        std::ranges::move(attention(harness, its_type, size, /*causal=*/false),
                                          std::back_inserter(all));
                        return all;
                      }});
    needs.head_size = std::max(needs.head_size, size);
  }
  if (which.experts) std::ranges::move(expert_checks(), std::back_inserter(checks));
  if (which.delta_head_size > 0) std::ranges::move(delta_net_checks(which.delta_head_size), std::back_inserter(checks));

  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  KernelHarness reference(*cpu, cpu_workspace_bytes(needs, 1));
  KernelHarness harness(device, workspace_size(needs));
  std::vector<Finding> findings;
  for (const Check& check : checks) {
    Finding finding{fmt::format("{}, {}", check.name, name_of(type)), 0, check.roundings * tolerance(type)};
    const Results expected = check.run(reference, type);
    const Results found = check.run(harness, type);
    for (size_t index = 0; index < found.size(); ++index) {
      finding.error = std::max(finding.error, scaled_error(found[index], expected[index]));
    }
    findings.push_back(finding);
  }
  findings.push_back(
      {fmt::format("memory behind the tensors, {}", name_of(type)), harness.guards_are_intact() ? 0. : 1.});
  return findings;
}

}  // namespace shardwise
