// The gated delta rule in its chunked form (Yang, Kautz and Hatamizadeh, 2024), for one value head and one row. The
// work within a chunk is matrix multiplications in fp32, and only the state passes from chunk to chunk.
//
// Both back ends run this code, with a Team: one thread of a CPU, or one block of a GPU. Each call of a Team is
// complete when it returns. The sizes that it gets are multiples of 16, apart from those of load() and store().
//   multiply<transpose_a, transpose_b>(out, a, b, accumulate)
//   for_items(count, body(i)), for_elements(matrix, body(i, j))
//   for_strips(columns, body(first))      Each call takes Team::strip columns.
//   sum_rows(matrix, term(i, j), take(i, sum))
//   load(matrix, tensor, part), store(tensor, part, matrix)    load() fills the rest of the matrix with zeros.
#pragma once

#include <cmath>

#include "runtime/delta_net_kernels.h"

#ifdef __CUDACC__
#define SHARDWISE_IN_TEAM __device__ __forceinline__
#else
#define SHARDWISE_IN_TEAM inline
#endif

namespace shardwise {

struct FloatMatrix {
  constexpr float& operator()(int row, int column = 0) const { return data[int64_t{row} * stride + column]; }

  float* data;
  int rows, columns, stride;
};

// A rectangle within a tensor.
struct TensorPart {
  int64_t first_row, rows, first_column, columns;
};

// The matrices of one chunk, in scratch memory. With decay(i, j) = exp(g[j + 1] + ... + g[i]) for j <= i:
//   r = v - diag(from_start) k S          the error of each token against the state before the chunk
//   u = inverse diag(beta) r              what each token writes, where inverse = (I + diag(beta) overlap)^-1
//   out = diag(from_start) q S + scores u
//   the next S = from_start[last] S + (diag(to_end) k)' u
struct DeltaChunk {
  static constexpr int multiple = 16;

  // Without memory it only counts.
  constexpr DeltaChunk(float* its_memory, const DeltaShape& shape, int64_t its_tokens)
      : memory(its_memory),
        tokens(static_cast<int>(its_tokens)),
        n(padded(its_tokens)),
        keys(padded(shape.key_size)),
        values(padded(shape.value_size)),
        query_scale_squared(1 / static_cast<float>(shape.key_size)) {}

  static constexpr int padded(int64_t size) { return static_cast<int>(round_up(size, multiple)); }
  // The rows are padded so that they spread over the sets of a cache.
  constexpr FloatMatrix take(int rows, int columns) {
    const int stride = columns > 1 ? columns + multiple : 1;
    const FloatMatrix matrix{memory != nullptr ? memory + used : nullptr, rows, columns, stride};
    used += rows * stride;
    return matrix;
  }

  float* memory;
  int tokens, n, keys, values;
  float query_scale_squared;
  int used = 0;

  // These four come first, since their places must not depend on the chunk's length.
  FloatMatrix state = take(keys, values), state_gradient = take(keys, values);
  FloatMatrix a_log = take(multiple, 1), dt_bias = take(multiple, 1);

  FloatMatrix q = take(n, keys), k = take(n, keys), v = take(n, values), u = take(n, values), out = take(n, values);
  FloatMatrix like_k = take(n, keys), like_v = take(n, values);
  FloatMatrix decay = take(n, n), overlap = take(n, n), scores = take(n, n), inverse = take(n, n);
  FloatMatrix beta = take(n, 1), a = take(n, 1), kept = take(n, 1);  // kept = exp(g)
  FloatMatrix from_start = take(n, 1), to_end = take(n, 1), q_factor = take(n, 1), k_factor = take(n, 1);

  FloatMatrix dq = take(n, keys), dk = take(n, keys), dv = take(n, values), d_scores = take(n, n);
  FloatMatrix d_overlap = take(n, n), d_beta = take(n, 1), dg = take(n, 1), da = take(n, 1);
  FloatMatrix by_token = take(n, 1), by_writer = take(n, 1), by_key = take(keys, 1);
};

// A DeltaRule and its other arguments, with a back end's own views for the model's type and for fp32.
template <class Typed, class Floats>
struct DeltaOperands {
  DeltaShape shape;
  Typed qkv, gates, a_log, dt_bias;
  Floats states;
  Typed out;  // in the backward pass, its gradient
  Floats carried{};
  Typed qkv_gradient{}, more_qk{}, gate_gradients{};
  Floats terms{};
};

template <class Typed, class Floats>
DeltaOperands<Typed, Floats> delta_operands(const DeltaRule& rule, const Tensor& out, const Tensor& carried,
                                            const DeltaGradients& d = {}) {
  return {rule.shape, rule.qkv, rule.gates, rule.a_log, rule.dt_bias, rule.states,
          out,        carried,  d.qkv,      d.more_qk,  d.gates,      d.terms};
}

namespace delta {

SHARDWISE_IN_TEAM float sigmoid(float x) { return 1 / (1 + expf(-x)); }
SHARDWISE_IN_TEAM float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

template <class Team>
SHARDWISE_IN_TEAM void scale_rows(const Team& team, FloatMatrix to, FloatMatrix from, FloatMatrix factors) {
  team.for_elements(to, [=](int i, int j) { to(i, j) = from(i, j) * factors(i); });
}

// take(i, the dot product of row i of a with that of b)
template <class Team, class Take>
SHARDWISE_IN_TEAM void row_dots(const Team& team, FloatMatrix a, FloatMatrix b, const Take& take) {
  const auto term = [=](int i, int j) { return a(i, j) * b(i, j); };
  team.sum_rows(a, term, take);
}

template <class Team>
SHARDWISE_IN_TEAM void normalize(const Team& team, FloatMatrix x, FloatMatrix factors, float squared_length) {
  row_dots(team, x, x, [=](int i, float sum) { factors(i) = sqrtf(squared_length / (sum + 1e-6F)); });
  scale_rows(team, x, x, factors);
}

template <class Team>
SHARDWISE_IN_TEAM void normalize_backward(const Team& team, FloatMatrix gradient, FloatMatrix y, FloatMatrix factors,
                                          float squared_length, FloatMatrix along) {
  row_dots(team, gradient, y, [=](int i, float sum) { along(i) = sum / squared_length; });
  team.for_elements(y, [=](int i, int j) { gradient(i, j) = (gradient(i, j) - y(i, j) * along(i)) * factors(i); });
}

// Products of exp(g) stay accurate where differences of the sums of g would not. Padding changes no state.
template <class Team>
SHARDWISE_IN_TEAM void find_decays(const Team& team, const DeltaChunk& c) {
  team.for_items(c.n, [&](int i) {
    c.beta(i) = i < c.tokens ? sigmoid(c.beta(i)) : 0;
    c.kept(i) = i < c.tokens ? expf(-expf(c.a_log(0)) * softplus(c.a(i) + c.dt_bias(0))) : 1;
  });
  team.for_strips(c.n, [&](int first) {
    float product[Team::strip] = {};
    for (int i = 0; i < c.n; ++i) {
      const float kept = c.kept(i);
      for (int l = 0; l < Team::strip; ++l) product[l] = i == first + l ? 1 : product[l] * kept;
      for (int l = 0; l < Team::strip; ++l) c.decay(i, first + l) = product[l];
    }
  });
  team.for_items(c.n, [&](int i) {
    c.from_start(i) = c.decay(i, 0) * c.kept(0);
    c.to_end(i) = c.decay(c.n - 1, i);
  });
}

// By forward substitution, which reads only the part of `overlap` below its diagonal.
template <class Team>
SHARDWISE_IN_TEAM void invert(const Team& team, const DeltaChunk& c) {
  team.for_strips(c.n, [&](int first) {
    for (int i = 0; i < c.n; ++i) {
      float sum[Team::strip] = {};
      for (int m = first; m < i; ++m) {
        const float factor = c.overlap(i, m);
        const float* earlier = &c.inverse(m, first);
        for (int l = 0; l < Team::strip; ++l) sum[l] = fmaf(factor, earlier[l], sum[l]);
      }
      const float beta = c.beta(i);
      for (int l = 0; l < Team::strip; ++l) c.inverse(i, first + l) = (i == first + l ? 1.0F : 0.0F) - beta * sum[l];
    }
  });
}

// Computes all up to u, and turns v into r.
template <class Team>
SHARDWISE_IN_TEAM void find_writes(const Team& team, const DeltaChunk& c) {
  normalize(team, c.q, c.q_factor, c.query_scale_squared);
  normalize(team, c.k, c.k_factor, 1);
  find_decays(team, c);
  team.template multiply<false, true>(c.overlap, c.k, c.k, false);
  team.template multiply<false, true>(c.scores, c.q, c.k, false);
  team.for_elements(c.decay, [&](int i, int j) {
    c.overlap(i, j) *= c.decay(i, j);
    c.scores(i, j) *= c.decay(i, j);
  });
  team.for_items(c.n, [&](int i) { c.overlap(i, i) = 0; });
  invert(team, c);
  team.template multiply<false, false>(c.like_v, c.k, c.state, false);
  team.for_elements(c.v, [&](int i, int j) {
    c.v(i, j) -= c.from_start(i) * c.like_v(i, j);
    c.like_v(i, j) = c.beta(i) * c.v(i, j);
  });
  team.template multiply<false, false>(c.u, c.inverse, c.like_v, false);
}

template <class Team>
SHARDWISE_IN_TEAM void decay_over_chunk(const Team& team, const DeltaChunk& c, FloatMatrix state) {
  const float factor = c.from_start(c.n - 1);
  team.for_elements(state, [=](int i, int j) { state(i, j) *= factor; });
}

template <class Team>
SHARDWISE_IN_TEAM void forward(const Team& team, const DeltaChunk& c) {
  team.template multiply<false, false>(c.out, c.q, c.state, false);
  scale_rows(team, c.out, c.out, c.from_start);
  team.template multiply<false, false>(c.out, c.scores, c.u, true);
  scale_rows(team, c.like_k, c.k, c.to_end);
  decay_over_chunk(team, c, c.state);
  team.template multiply<true, false>(c.state, c.like_k, c.u, true);
}

// `out` holds the output's gradient. It leaves those of r in dv and of beta, and minus that of diag(beta) overlap in
// d_overlap.
template <class Team>
SHARDWISE_IN_TEAM void backward_to_errors(const Team& team, const DeltaChunk& c) {
  team.template multiply<false, false>(c.like_v, c.k, c.state_gradient, false);
  scale_rows(team, c.like_v, c.like_v, c.to_end);
  row_dots(team, c.like_v, c.u, [&](int i, float sum) { c.by_writer(i) = sum; });
  team.template multiply<true, false>(c.like_v, c.scores, c.out, true);  // the gradient of u
  team.template multiply<false, true>(c.d_scores, c.out, c.u, false);
  team.template multiply<true, false>(c.dv, c.inverse, c.like_v, false);
  team.template multiply<false, true>(c.d_overlap, c.dv, c.u, false);
  row_dots(team, c.dv, c.v, [&](int i, float sum) { c.d_beta(i) = sum; });
  row_dots(team, c.d_overlap, c.overlap, [&](int i, float sum) { c.d_beta(i) -= sum; });
  scale_rows(team, c.dv, c.dv, c.beta);
}

// The terms in which a state stands. The gradient of the next chunk's state becomes that of this chunk's.
template <class Team>
SHARDWISE_IN_TEAM void backward_through_states(const Team& team, const DeltaChunk& c) {
  row_dots(team, c.state_gradient, c.state, [&](int i, float sum) { c.by_key(i) = sum; });
  team.template multiply<false, true>(c.dk, c.u, c.state_gradient, false);
  team.for_elements(c.out, [&](int i, int j) {
    c.out(i, j) *= c.from_start(i);
    c.like_v(i, j) = -c.from_start(i) * c.dv(i, j);
  });
  team.template multiply<false, true>(c.dq, c.out, c.state, false);
  team.template multiply<false, true>(c.like_k, c.like_v, c.state, false);
  row_dots(team, c.dq, c.q, [&](int i, float sum) { c.by_token(i) = sum; });
  row_dots(team, c.like_k, c.k, [&](int i, float sum) { c.by_token(i) += sum; });
  team.for_elements(c.dk, [&](int i, int j) { c.dk(i, j) = c.dk(i, j) * c.to_end(i) + c.like_k(i, j); });
  decay_over_chunk(team, c, c.state_gradient);
  team.template multiply<true, false>(c.state_gradient, c.q, c.out, true);
  team.template multiply<true, false>(c.state_gradient, c.k, c.like_v, true);
}

// g[i] is in decay(m, j) for j < i <= m, in from_start[m] for i <= m, and in to_end[j] for j < i.
template <class Team>
SHARDWISE_IN_TEAM void backward_to_gates(const Team& team, const DeltaChunk& c) {
  const FloatMatrix from_below = c.inverse;
  team.for_strips(c.n, [&](int first) {
    float sum[Team::strip] = {};
    for (int i = c.n - 1; i >= 0; --i) {
      const float beta = c.beta(i);
      for (int l = 0, j = first; l < Team::strip; ++l, ++j)
        sum[l] += c.d_scores(i, j) * c.scores(i, j) - beta * c.d_overlap(i, j) * c.overlap(i, j);
      for (int l = 0; l < Team::strip; ++l) from_below(i, first + l) = first + l < i ? sum[l] : 0;
    }
  });
  team.sum_rows(from_below, from_below, [&](int i, float sum) { c.dg(i) = sum; });
  team.for_items(c.n, [&](int i) {
    float of_state = 0;
    for (int m = 0; m < c.keys; ++m) of_state += c.by_key(m);
    float dg = c.dg(i) + of_state * c.from_start(c.n - 1);
    for (int m = 0; m < c.n; ++m) dg += m < i ? c.by_writer(m) : c.by_token(m);
    const float rate = -expf(c.a_log(0));
    const float step = c.a(i) + c.dt_bias(0);
    c.dg(i) = dg * rate * softplus(step);  // now a term of A_log's gradient
    c.da(i) = dg * rate * sigmoid(step);
    c.d_beta(i) *= c.beta(i) * (1 - c.beta(i));
  });
}

template <class Team>
SHARDWISE_IN_TEAM void backward_to_queries_and_keys(const Team& team, const DeltaChunk& c) {
  team.for_elements(c.decay, [&](int i, int j) {
    c.d_scores(i, j) *= c.decay(i, j);
    c.d_overlap(i, j) *= -c.beta(i) * c.decay(i, j);
  });
  team.for_items(c.n, [&](int i) { c.d_overlap(i, i) = 0; });
  team.template multiply<false, false>(c.dq, c.d_scores, c.k, true);
  team.template multiply<true, false>(c.dk, c.d_scores, c.q, true);
  team.for_elements(c.decay, [&](int i, int j) { c.overlap(i, j) = c.d_overlap(i, j) + c.d_overlap(j, i); });
  team.template multiply<false, false>(c.dk, c.overlap, c.k, true);
  normalize_backward(team, c.dq, c.q, c.q_factor, c.query_scale_squared, c.by_token);
  normalize_backward(team, c.dk, c.k, c.k_factor, 1, c.by_token);
}

// Where one head's part of a chunk lies in the operands.
struct Places {
  constexpr TensorPart columns(int64_t first_column, int64_t count) const {
    return {first, tokens, first_column, count};
  }
  // 0 for the queries and 1 for the keys, and so on in DeltaGradients::more_qk.
  constexpr TensorPart keyed(int64_t which) const {
    return columns(which * shape.key_width() + head / shape.group() * shape.key_size, shape.key_size);
  }
  constexpr TensorPart v() const { return columns(2 * shape.key_width() + head * shape.value_size, shape.value_size); }
  constexpr TensorPart out() const { return columns(head * shape.value_size, shape.value_size); }
  constexpr TensorPart gate(int64_t which) const { return columns(which * shape.value_heads + head, 1); }
  constexpr TensorPart state(int64_t slot) const {
    return {(slot * shape.value_heads + head) * shape.key_size, shape.key_size, 0, shape.value_size};
  }
  // Chunks that do not start a row lie at least a chunk's length apart, even in different rows.
  constexpr TensorPart saved_state() const { return state(first / DeltaShape::chunk - 1); }

  DeltaShape shape;
  int64_t head, first, tokens;
};

constexpr Places places_of(const DeltaShape& shape, int64_t head, int64_t first, int64_t end) {
  return {shape, head, first, end - first < DeltaShape::chunk ? end - first : DeltaShape::chunk};
}

template <class Team, class Operands>
SHARDWISE_IN_TEAM void load_chunk(const Team& team, const DeltaChunk& c, const Operands& t, const Places& at) {
  team.load(c.q, t.qkv, at.keyed(0));
  team.load(c.k, t.qkv, at.keyed(1));
  team.load(c.v, t.qkv, at.v());
  team.load(c.beta, t.gates, at.gate(0));
  team.load(c.a, t.gates, at.gate(1));
  team.load(c.a_log, t.a_log, {0, 1, at.head, 1});
  team.load(c.dt_bias, t.dt_bias, {0, 1, at.head, 1});
}

template <class Team, class Operands>
SHARDWISE_IN_TEAM void store_gradients(const Team& team, const DeltaChunk& c, const Operands& t, const Places& at) {
  const int64_t member = at.head % t.shape.group();
  if (t.qkv_gradient) team.store(t.qkv_gradient, at.v(), c.dv);
  if (t.qkv_gradient && member == 0) {
    team.store(t.qkv_gradient, at.keyed(0), c.dq);
    team.store(t.qkv_gradient, at.keyed(1), c.dk);
  }
  if (t.more_qk && member > 0) {
    team.store(t.more_qk, at.keyed(2 * member - 2), c.dq);
    team.store(t.more_qk, at.keyed(2 * member - 1), c.dk);
  }
  if (t.gate_gradients) {
    team.store(t.gate_gradients, at.gate(0), c.d_beta);
    team.store(t.gate_gradients, at.gate(1), c.da);
  }
  if (t.terms) {
    team.store(t.terms, at.gate(0), c.dg);
    team.store(t.terms, at.gate(1), c.da);
  }
}

}  // namespace delta

// The floats of scratch memory that a team needs.
constexpr int64_t delta_scratch_floats(const DeltaShape& shape) {
  return DeltaChunk(nullptr, shape, DeltaShape::chunk).used;
}

// For the row whose tokens are those from `start` up to `end`.
template <class Team, class Operands>
SHARDWISE_IN_TEAM void run_delta_rule(const Team& team, float* memory, const Operands& t, int64_t head, int64_t start,
                                      int64_t end) {
  for (int64_t first = start; first < end; first += DeltaShape::chunk) {
    const delta::Places at = delta::places_of(t.shape, head, first, end);
    const DeltaChunk c(memory, t.shape, at.tokens);
    if (first > start) {
      team.store(t.states, at.saved_state(), c.state);
    } else {
      team.load(c.state, t.carried, t.carried ? at.state(0) : TensorPart{});
    }
    delta::load_chunk(team, c, t, at);
    delta::find_writes(team, c);
    delta::forward(team, c);
    team.store(t.out, at.out(), c.out);
    if (t.carried) team.store(t.carried, at.state(0), c.state);
  }
}

template <class Team, class Operands>
SHARDWISE_IN_TEAM void run_delta_rule_backward(const Team& team, float* memory, const Operands& t, int64_t head,
                                               int64_t start, int64_t end) {
  for (int64_t chunk = divide_up(end - start, DeltaShape::chunk) - 1; chunk >= 0; --chunk) {
    const delta::Places at = delta::places_of(t.shape, head, start + chunk * DeltaShape::chunk, end);
    const DeltaChunk c(memory, t.shape, at.tokens);
    if (at.first + at.tokens == end) team.load(c.state_gradient, t.states, {});
    team.load(c.state, t.states, chunk > 0 ? at.saved_state() : TensorPart{});
    team.load(c.out, t.out, at.out());
    delta::load_chunk(team, c, t, at);
    delta::find_writes(team, c);
    delta::backward_to_errors(team, c);
    delta::backward_through_states(team, c);
    delta::backward_to_gates(team, c);
    delta::backward_to_queries_and_keys(team, c);
    delta::store_gradients(team, c, t, at);
  }
}

}  // namespace shardwise
