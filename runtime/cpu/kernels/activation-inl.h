// Activation functions and their slopes.
#if defined(SHARDWISE_KERNELS_ACTIVATION_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ACTIVATION_TOGGLE
#undef SHARDWISE_KERNELS_ACTIVATION_TOGGLE
#else
#define SHARDWISE_KERNELS_ACTIVATION_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

struct Activated {
  Vector value;
  Vector slope;
};

// x (1 + tanh u) / 2 = x sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
struct GeluTanh {
  HWY_INLINE Activated operator()(Vector x) const {
    constexpr float linear = 1.5957691216F;
    constexpr float cubic = linear * 0.044715F;
    const Vector square = x * x;
    const Vector gate = splat(1) / (splat(1) + exponential(x * hn::MulAdd(square, splat(-cubic), splat(-linear))));
    const Vector value = x * gate;
    return {value, hn::MulAdd(value * (splat(1) - gate), hn::MulAdd(square, splat(3 * cubic), splat(linear)), gate)};
  }
};

// x Phi(x), with the normal tail from Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8.
struct GeluErf {
  HWY_INLINE Activated operator()(Vector x) const {
    const Vector density = exponential(x * x * splat(-0.5F)) * splat(0.3989422804F);
    const Vector t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1));
    Vector series = hn::MulAdd(splat(1.330274429F), t, splat(-1.821255978F));
    series = hn::MulAdd(series, t, splat(1.781477937F));
    series = hn::MulAdd(series, t, splat(-0.356563782F));
    series = hn::MulAdd(series, t, splat(0.319381530F));
    const Vector tail = density * series * t;
    const Vector below = hn::IfThenElse(hn::Lt(x, splat(0)), tail, splat(1) - tail);
    return {x * below, hn::MulAdd(x, density, below)};
  }
};

struct Relu {
  HWY_INLINE Activated operator()(Vector x) const {
    const auto off = hn::Le(x, splat(0));
    return {hn::IfThenZeroElse(off, x), hn::IfThenZeroElse(off, splat(1))};
  }
};

struct Silu {
  HWY_INLINE Activated operator()(Vector x) const {
    const Vector gate = splat(1) / (splat(1) + exponential(hn::Neg(x)));
    const Vector value = x * gate;
    return {value, hn::MulAdd(value, splat(1) - gate, gate)};
  }
};

struct Tanh {
  HWY_INLINE Activated operator()(Vector x) const {
    const Vector value = splat(1) - splat(2) / (splat(1) + exponential(x + x));
    return {value, hn::NegMulAdd(value, value, splat(1))};
  }
};

struct Sigmoid {
  HWY_INLINE Activated operator()(Vector x) const {
    const Vector value = splat(1) / (splat(1) + exponential(hn::Neg(x)));
    return {value, hn::NegMulAdd(value, value, value)};
  }
};

// body(f(in), at, lanes) for each vector of `in`, where at(tensor) is its place in another tensor.
template <class Body>
void for_activated(Workers& workers, const Tensor& in, Activation activation, const Body& body) {
  const auto map = [&](auto function) {
    with_type(in.type, [&]<class Element>(Element) {
      workers.for_runs(in, [&](int64_t row, int64_t first, int64_t count) {
        const Element* x = in.row<Element>(row) + first;
        for_vectors(count, [=](int64_t i, int64_t n) {
          const auto at = [=](const Tensor& tensor) {
            return reinterpret_cast<Element*>(tensor.data) + row * tensor.stride + first + i;
          };
          body(function(load(x + i, n)), at, n);
        });
      });
    });
  };
  switch (activation) {
    case Activation::gelu_tanh: return map(GeluTanh{});
    case Activation::gelu_erf: return map(GeluErf{});
    case Activation::relu: return map(Relu{});
    case Activation::silu: return map(Silu{});
    case Activation::tanh: return map(Tanh{});
    case Activation::sigmoid: return map(Sigmoid{});
  }
}

inline void activate(Workers& workers, const Tensor& out, const Tensor& in, Activation activation) {
  for_activated(workers, in, activation, [=](Activated f, auto at, int64_t n) { store(f.value, at(out), n); });
}

inline void activate_backward(Workers& workers, const Tensor& gradient, const Tensor& in, Activation activation,
                              const Tensor& out) {
  for_activated(workers, in, activation, [=](Activated f, auto at, int64_t n) {
    store(f.slope * load(at(gradient), n), at(gradient), n);
    if (out) store(f.value, at(out), n);
  });
}

inline void gate(Workers& workers, const Tensor& out, const GatePair& in, Activation activation) {
  const Tensor b = in.b;
  for_activated(workers, in.a, activation,
                [=](Activated f, auto at, int64_t n) { store(f.value * load(at(b), n), at(out), n); });
}

inline void gate_backward(Workers& workers, const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in,
                          Activation activation, const Tensor& out) {
  const Tensor b = in.b;
  for_activated(workers, in.a, activation, [=](Activated f, auto at, int64_t n) {
    const Vector dy = load(at(out_gradient), n);
    const Vector passed = load(at(b), n);
    if (out) store(f.value * passed, at(out), n);
    store(dy * passed * f.slope, at(in_gradient.a), n);
    store(dy * f.value, at(in_gradient.b), n);
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
