// Activation functions with their slopes, and dropout.
#include "runtime/cuda/kernels/column_sums.cuh"

namespace shardwise::cuda {
namespace {

struct Activated {
  float value;
  float slope;
};

// x (1 + tanh u) / 2 = x sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
struct GeluTanh {
  __device__ Activated operator()(float x) const {
    constexpr float linear = 1.5957691216F;
    constexpr float cubic = linear * 0.044715F;
    const float gate = __fdividef(1, 1 + __expf(x * fmaf(x * x, -cubic, -linear)));
    return {x * gate, fmaf(x * gate * (1 - gate), fmaf(x * x, 3 * cubic, linear), gate)};
  }
};

struct GeluErf {
  __device__ Activated operator()(float x) const {
    const float below = fmaf(erff(x * 0.7071067812F), 0.5F, 0.5F);
    return {x * below, fmaf(x * 0.3989422804F, __expf(-0.5F * x * x), below)};
  }
};

struct Relu {
  __device__ Activated operator()(float x) const { return x <= 0 ? Activated{0, 0} : Activated{x, 1}; }
};

struct Silu {
  __device__ Activated operator()(float x) const {
    const float gate = __fdividef(1, 1 + __expf(-x));
    return {x * gate, fmaf(x * gate, 1 - gate, gate)};
  }
};

struct Tanh {
  __device__ Activated operator()(float x) const {
    const float value = tanhf(x);
    return {value, fmaf(-value, value, 1)};
  }
};

struct Sigmoid {
  __device__ Activated operator()(float x) const {
    const float value = __fdividef(1, 1 + __expf(-x));
    return {value, fmaf(-value, value, value)};
  }
};

// body(i, f(x[i])) for each element. Every thread takes the same branch, and these kernels wait for memory, so one
// kernel serves all functions.
template <class Body>
__device__ __forceinline__ void each_activated(Activation activation, const Pack& x, const Body& body) {
  const auto map = [&](auto function) { each([&](int i) { body(i, function(x[i])); }); };
  switch (activation) {
    case Activation::gelu_tanh: return map(GeluTanh{});
    case Activation::gelu_erf: return map(GeluErf{});
    case Activation::relu: return map(Relu{});
    case Activation::silu: return map(Silu{});
    case Activation::tanh: return map(Tanh{});
    case Activation::sigmoid: return map(Sigmoid{});
  }
}

template <class Element>
__global__ void activation_kernel(Matrix<Element> out, Matrix<Element> in, Activation activation) {
  const Place place(in);
  if (!place.inside) return;
  Pack x = in.load(place);
  each_activated(activation, x, [&](int i, Activated f) { x[i] = f.value; });
  out.store(place, x);
}

// Like the two below, it is a map for column_sums.cuh.
template <class Element>
struct ActivationBackward {
  __device__ void operator()(int64_t row, int64_t column, Pack (&dx)[1]) const {
    Pack x = in.load(row, column);
    dx[0] = gradient.load(row, column);
    each_activated(activation, x, [&](int i, Activated f) {
      x[i] = f.value;
      dx[0][i] *= f.slope;
    });
    gradient.store(row, column, dx[0]);
    if (out) out.store(row, column, x);
  }

  Matrix<Element> gradient, in, out;
  Activation activation;
};

// The two halves of a gate's input, or of its gradient.
template <class Element>
struct Halves {
  Halves(const GatePair& both) : a(both.a), b(both.b) {}  // converts, like Matrix

  Matrix<Element> a, b;
};

template <class Element>
__global__ void gate_kernel(Matrix<Element> out, Halves<Element> in, Activation activation) {
  const Place place(out);
  if (!place.inside) return;
  const Pack a = in.a.load(place);
  Pack y = in.b.load(place);
  each_activated(activation, a, [&](int i, Activated f) { y[i] *= f.value; });
  out.store(place, y);
}

template <class Element>
struct GateBackward {
  __device__ void operator()(int64_t row, int64_t column, Pack (&dx)[2]) const {
    const Pack dy = out_gradient.load(row, column);
    const Pack a = in.a.load(row, column);
    Pack y = in.b.load(row, column);
    each_activated(activation, a, [&](int i, Activated f) {
      dx[0][i] = dy[i] * y[i] * f.slope;
      dx[1][i] = dy[i] * f.value;
      y[i] *= f.value;
    });
    in_gradient.a.store(row, column, dx[0]);
    in_gradient.b.store(row, column, dx[1]);
    if (out) out.store(row, column, y);
  }

  Halves<Element> in_gradient, in;
  Matrix<Element> out_gradient, out;
  Activation activation;
};

template <class Element>
struct DropoutAdd {
  __device__ void operator()(int64_t row, int64_t column, Pack (&results)[1]) const {
    Pack& x = results[0];
    x = in.load(row, column);
    each([&](int i) { x[i] *= scale; });
    if (noise) {
      const uint64_t key = noise.key(row);
      each([&](int i) { x[i] = noise.apply(x[i], key, column + i); });
    }
    if (residual) x += residual.load(row, column);
    out.store(row, column, x);
  }

  Matrix<Element> out, in, residual;
  Noise noise;
  float scale;
};

}  // namespace

void activate(const Queue& queue, const Tensor& out, const Tensor& in, Activation activation) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue, "activation", activation_kernel<Element>, pack_grid(in), out, in, activation);
  });
}

void activate_backward(const Queue& queue, const Tensor& gradient, const Tensor& in, Activation activation,
                       const Tensor& out, const Tensor& column_sums) {
  with_type(in.type, [&]<class Element>(Element) {
    map_and_sum(queue, "activation backward", in, ActivationBackward<Element>{gradient, in, out, activation},
                column_sums);
  });
}

void gate(const Queue& queue, const Tensor& out, const GatePair& in, Activation activation) {
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue, "gate", gate_kernel<Element>, pack_grid(out), out, in, activation);
  });
}

void gate_backward(const Queue& queue, const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in,
                   Activation activation, const Tensor& out, const Tensor& column_sums) {
  with_type(out_gradient.type, [&]<class Element>(Element) {
    map_and_sum<2>(queue, "gate backward", out_gradient,
                   GateBackward<Element>{in_gradient, in, out_gradient, out, activation}, column_sums);
  });
}

void dropout_add(const Queue& queue, const Tensor& out, const Tensor& in, const Tensor& residual,
                 const Dropout& dropout, const Tensor& column_sums) {
  with_type(in.type, [&]<class Element>(Element) {
    map_and_sum(queue, "dropout", in, DropoutAdd<Element>{out, in, residual, dropout, dropout.scale}, column_sums);
  });
}

}  // namespace shardwise::cuda
