// Routing, and the matrix multiplications of experts. Those always take our own kernels, since oneDNN would
// generate code anew for each number of rows.
#if defined(SHARDWISE_KERNELS_EXPERTS_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_EXPERTS_TOGGLE
#undef SHARDWISE_KERNELS_EXPERTS_TOGGLE
#else
#define SHARDWISE_KERNELS_EXPERTS_TOGGLE
#endif

#include <numeric>
#include <vector>

#include "runtime/cpu/kernels/matmul-inl.h"
#include "runtime/numerics/routing.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

template <class Element>
void softmax_row(float* probabilities, const Element* logits, int64_t count) {
  for_vectors(count, [=](int64_t i, int64_t n) { store(load(logits + i, n), probabilities + i, n); });
  const Vector top = splat(largest(probabilities, count));
  for_vectors(
      count, [=](int64_t i, int64_t n) { store(exponential(load(probabilities + i, n) - top), probabilities + i, n); });
  const Vector sum = splat(std::accumulate(probabilities, probabilities + count, 0.0F));
  for_vectors(count, [=](int64_t i, int64_t n) { store(load(probabilities + i, n) / sum, probabilities + i, n); });
}

inline void choose_experts(const Routes& routes, int64_t token) {
  const float* probabilities = routes.probabilities.row<float>(token);
  auto* shares = routes.shares.row<float>(token);
  uint64_t previous = UINT64_MAX;
  float total = 0;
  for (int64_t j = 0; j < routes.choices.columns; ++j) {
    uint64_t best = 0;
    for (int32_t expert = 0; expert < routes.probabilities.columns; ++expert) {
      const uint64_t key = route_key(probabilities[expert], expert);
      best = std::max(best, key < previous ? key : 0);
    }
    routes.choices.row<int32_t>(token)[j] = expert_in(best);
    total += shares[j] = probability_in(best);
    previous = best;
  }
  for (int64_t j = 0; routes.normalized && j < routes.choices.columns; ++j) shares[j] /= total;
}

inline void tally_row(const RouteTally& tally, const Routes& routes, int64_t first, int64_t end) {
  const int64_t experts = routes.probabilities.columns;
  std::vector<float> loads(experts);
  std::vector<float> probabilities(experts);
  for (int64_t token = first; token < end; ++token) {
    for (int64_t j = 0; j < routes.choices.columns; ++j) loads[routes.choices.row<int32_t>(token)[j]] += 1;
    add_row(probabilities.data(), routes.probabilities.row<float>(token), experts);
  }
  const auto choices = static_cast<float>((end - first) * routes.choices.columns);
  const auto routed = static_cast<float>((end - first) * tally.layers);
  float entropy = 0;
  float loss = 0;
  for (int64_t e = 0; e < experts; ++e) {
    if (loads[e] > 0) entropy -= loads[e] / choices * std::log(loads[e] / choices);
    if (!tally.totals) continue;
    auto* totals = tally.totals.row<float>(first);
    loss += add_to_balance(totals[e], totals[experts + e], tally.layer == 0, loads[e], probabilities[e],
                           static_cast<float>(experts), routed);
  }
  const float weight = static_cast<float>(end - first) / static_cast<float>(tally.layers);
  tally.figures.row<float>(0)[first] = weight * std::ranges::max(loads) * static_cast<float>(experts) / choices;
  tally.figures.row<float>(1)[first] = weight * std::exp(entropy) / static_cast<float>(experts);
  tally.figures.row<float>(2)[first] = loss;
}

// One group's multiplication, for some of the output's columns.
inline void multiply_group(const Worker& worker, Arithmetic arithmetic, const Output& output, const Factor& a,
                           const Factor& b, bool accumulate) {
  const Tensor& out = output.out;
  for (int64_t row = 0; b.rows() == 0 && !accumulate && row < out.rows; ++row)
    std::memset(out.row(row), 0, out.columns * size_of(out.type));
  const int64_t most_rows = largest_tile(arithmetic, out, b.rows()).rows;
  for (int64_t row = 0; b.rows() > 0 && row < out.rows; row += most_rows) {
    const int64_t rows = std::min(most_rows, out.rows - row);
    multiply_tile(worker, arithmetic, output.part(row, rows, 0, out.columns), a.row_range(row, rows), b, accumulate);
  }
}

class CpuExpertKernels final : public ExpertKernels {
 public:
  CpuExpertKernels(Workers& workers, const Multiplier& multiplier) : workers_(workers), multiplier_(multiplier) {}

  void route(const Routes& routes, const Tensor& logits) override {
    with_type(logits.type, [&]<class Element>(Element) {
      workers_.for_rows(logits, [&](int64_t token) {
        softmax_row(routes.probabilities.row<float>(token), logits.row<Element>(token), logits.columns);
        choose_experts(routes, token);
      });
    });
  }

  void route_backward(const Tensor& logit_gradient, const Tensor& share_gradient, const Routes& routes,
                      const BalanceGradient& balance) override {
    const int64_t experts = logit_gradient.columns;
    with_type(logit_gradient.type, [&]<class Element>(Element) {
      workers_.for_rows(logit_gradient, [&](int64_t token) {
        const float* probabilities = routes.probabilities.row<float>(token);
        const ChosenGradients chosen(probabilities, routes.choices.row<int32_t>(token),
                                     share_gradient.row<float>(token), routes.choices.columns, routes.normalized);
        const float* of_balance =
            balance.totals ? balance.totals.row<float>(token - *balance.positions.row<int32_t>(token)) : nullptr;
        const auto balancing = [&](int64_t e) { return of_balance != nullptr ? balance.weight * of_balance[e] : 0; };
        float mean = chosen.mean;
        for (int64_t e = 0; e < experts; ++e) mean += probabilities[e] * balancing(e);
        for_vectors(experts, [&](int64_t i, int64_t n) {
          std::array<float, lanes> gradients{};
          for (int64_t e = 0; e < n; ++e) gradients[e] = chosen.of(i + e) + balancing(i + e) - mean;
          store(load(probabilities + i, n) * load(gradients.data()), logit_gradient.row<Element>(token) + i, n);
        });
      });
    });
  }

  void tally(const RouteTally& tally, const Routes& routes) override {
    const std::span offsets = tally.row_offsets;
    zero(workers_, tally.figures);
    workers_.for_each(std::ssize(offsets) - 1, [&](int64_t row) {
      if (offsets[row] < offsets[row + 1]) tally_row(tally, routes, offsets[row], offsets[row + 1]);
    });
  }

  // A counting sort. Each expert's offset runs through its rows, and so ends as that of the next expert.
  void sort(const SortedRoutes& sorted, const Routes& routes) override {
    const std::span offsets(sorted.offsets.row<int32_t>(), sorted.offsets.rows);
    const std::span choices(routes.choices.row<int32_t>(), routes.choices.elements());
    std::ranges::fill(offsets, 0);
    for (const int32_t expert : choices) ++offsets[expert + 1];
    std::exclusive_scan(offsets.begin(), offsets.end(), offsets.begin(), 0);
    for (int64_t choice = 0; choice < std::ssize(choices); ++choice) {
      const int32_t place = sorted.places.row<int32_t>()[choice] = offsets[choices[choice] + 1]++;
      *sorted.tokens.row<int32_t>(place) = static_cast<int32_t>(choice / routes.choices.columns);
      *sorted.shares.row<float>(place) = routes.shares.row<float>()[choice];
    }
  }

  void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                      const MatmulOptions& product) override {
    const int64_t each = check_grouped_matmul(out, a, b, offsets, product);
    const int64_t groups = offsets.rows - 1;
    const Output output = output_of(out, product);
    const bool stacks_out = product.transpose_a;
    const std::byte* nf4 = right_factor(b, product).nf4;
    const Arithmetic arithmetic = arithmetic_of_shape(arithmetic_for(a.type), {a, stacks_out}, {out, false, nf4});
    const int64_t most_depth = stacks_out ? a.rows : a.columns;
    const int64_t least_bands = divide_up(out.columns, largest_tile(arithmetic, out, most_depth).columns);
    const int64_t wanted_bands = std::max(least_bands, divide_up(4 * (workers_.threads() - 1), groups));
    const int64_t band = round_up(divide_up(out.columns, wanted_bands), patch_columns);
    const int64_t bands = divide_up(out.columns, band);
    workers_.for_each_with_workspace(workers_.workspace(), groups * bands, [&](int64_t task, Worker& worker) {
      const int64_t group = task / bands;
      const int64_t first = *offsets.row<int32_t>(group);
      const int64_t rows = *offsets.row<int32_t>(group + 1) - first;
      const int64_t column = task % bands * band;
      const int64_t columns = std::min(band, out.columns - column);
      const Factor right{stacks_out ? b.row_range(first, rows) : b.row_range(group * each, each), product.transpose_b,
                         nf4};
      multiply_group(worker, arithmetic,
                     output.part(stacks_out ? group * each : first, stacks_out ? each : rows, column, columns),
                     {a.row_range(first, rows), product.transpose_a}, right.column_range(column, columns),
                     starts_from_output(out, product));
    });
  }

  void combine(const Tensor& out, const Tensor& rows, const Tensor& places, const Tensor& residual) override {
    with_type(out.type, [&]<class Element>(Element) {
      workers_.for_rows(out, [&](int64_t token) {
        const std::span own(places.row<int32_t>(token), places.columns);
        for_vectors(out.columns, [&](int64_t i, int64_t n) {
          Vector sum = residual ? load(residual.row<Element>(token) + i, n) : hn::Zero(floats);
          for (const int32_t place : own)
            sum += load(reinterpret_cast<Element*>(rows.data) + place * rows.stride + i, n);
          store(sum, out.row<Element>(token) + i, n);
        });
      });
    });
  }

  void scale_rows(const Tensor& out, const Tensor& in, const Tensor& factors) override {
    with_type(in.type, [&]<class Element>(Element) {
      workers_.for_rows(in, [&](int64_t row) {
        const Element* x = in.row<Element>(row);
        Element* y = out.row<Element>(row);
        const float factor = *factors.row<float>(row);
        for_vectors(in.columns, [=](int64_t i, int64_t n) { store(load(x + i, n) * splat(factor), y + i, n); });
      });
    });
  }

  void scale_rows_backward(const Tensor& in_gradient, const Tensor& factor_gradient, const Tensor& out_gradient,
                           const Tensor& in, const Tensor& factors) override {
    with_type(in.type, [&]<class Element>(Element) {
      workers_.for_rows(in, [&](int64_t row) {
        const Element* x = in.row<Element>(row);
        const Element* dy = out_gradient.row<Element>(row);
        Element* dx = in_gradient ? in_gradient.row<Element>(row) : nullptr;
        const float factor = *factors.row<float>(row);
        Vector sum = hn::Zero(floats);
        for_vectors(in.columns, [&](int64_t i, int64_t n) {
          const Vector gradient = load(dy + i, n);
          sum = hn::MulAdd(gradient, load(x + i, n), sum);
          if (dx != nullptr) store(gradient * splat(factor), dx + i, n);
        });
        *factor_gradient.row<float>(row) = lane_sum(sum);
      });
    });
  }

 private:
  // A CPU whose bf16 is left to oneDNN multiplies here as it would without those instructions.
  Arithmetic arithmetic_for(DType type) const {
    Multiplier own = multiplier_;
    own.instructions.bf16_matmul = own(type) == Arithmetic::bf16;
    return own(type);
  }

  Workers& workers_;
  const Multiplier& multiplier_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
