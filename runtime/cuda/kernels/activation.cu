// Activation functions with their slopes, and dropout.
#include "runtime/cuda/kernels/packs.cuh"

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

template <class Body>
void with_function(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::gelu_tanh: return body(GeluTanh{});
    case Activation::gelu_erf: return body(GeluErf{});
    case Activation::relu: return body(Relu{});
  }
}

template <class Element, class Function, bool backward>
__global__ void activation_kernel(Matrix<Element> out, Matrix<Element> in) {
  const Place place(in);
  if (!place.inside) return;
  const Pack x = in.load(place);
  Pack y = backward ? out.load(place) : Pack{};
  each([&](int i) { y[i] = backward ? y[i] * Function{}(x[i]).slope : Function{}(x[i]).value; });
  out.store(place, y);
}

template <bool backward>
void launch_activation(const Queue& queue, const Tensor& out, const Tensor& in, Activation activation) {
  with_type(in.type, [&]<class Element>(Element) {
    with_function(activation, [&]<class Function>(Function) {
      launch(queue, "activation", activation_kernel<Element, Function, backward>, pack_grid(in), out, in);
    });
  });
}

template <class Element>
__global__ void dropout_kernel(Matrix<Element> out, Matrix<Element> in, Matrix<Element> residual, Noise noise) {
  const Place place(in);
  if (!place.inside) return;
  Pack x = in.load(place);
  if (noise) {
    const uint64_t key = noise.key(place.row);
    each([&](int i) { x[i] = noise.apply(x[i], key, place.column + i); });
  }
  if (residual) x += residual.load(place);
  out.store(place, x);
}

}  // namespace

void activate(const Queue& queue, const Tensor& out, const Tensor& in, Activation activation) {
  launch_activation<false>(queue, out, in, activation);
}

void activate_backward(const Queue& queue, const Tensor& gradient, const Tensor& in, Activation activation) {
  launch_activation<true>(queue, gradient, in, activation);
}

void dropout_add(const Queue& queue, const Tensor& out, const Tensor& in, const Tensor& residual,
                 const Dropout& dropout) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue, "dropout", dropout_kernel<Element>, pack_grid(in), out, in, residual, dropout);
  });
}

}  // namespace shardwise::cuda
