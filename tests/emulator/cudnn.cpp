// cuDNN's attention graphs, as plain loops over the layouts that the real graphs are given. It refuses what cuDNN 9.19
// refuses; tests/cudnn/ asks the real library.
#include <cmath>
#include <numeric>
#include <vector>

#include "emulator/faults.h"
#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"
#include "runtime/cuda/cudnn/library.h"

namespace shardwise::emulator {
namespace {

using cuda::CudnnShape;
using cuda::CudnnTensor;
using Pointers = std::map<CudnnTensor, void*>;
using Vector = std::vector<float>;

// One run of a graph.
class GraphRun {
 public:
  GraphRun(const CudnnShape& shape, const Pointers& pointers, const Operation& operation)
      : shape_(shape), pointers_(pointers), operation_(operation) {}

  void attend(int64_t row, int64_t key_head) const {
    using enum CudnnTensor;
    const int64_t length = number<int32_t>(lengths, row);
    require(length >= 0 && length <= shape_.length, "a row of {} tokens is given to a graph for {}", length,
            shape_.length);
    Keys keys;
    for (int64_t token = 0; token < length; ++token) {
      keys.k.push_back(load(k, row, key_head, token));
      keys.v.push_back(load(v, row, key_head, token));
    }
    keys.k_gradient = keys.v_gradient = std::vector(length, Vector(shape_.head_size));
    for (int64_t head = key_head * shape_.group; head < (key_head + 1) * shape_.group; ++head) {
      for (int64_t token = 0; token < length; ++token)
        shape_.backward ? differentiate(keys, row, head, token) : weigh(keys, row, head, token);
    }
    for (int64_t token = 0; shape_.backward && token < length; ++token) {
      store(k_gradient, row, key_head, token, keys.k_gradient[token]);
      store(v_gradient, row, key_head, token, keys.v_gradient[token]);
    }
  }

 private:
  struct Keys {
    std::vector<Vector> k, v, k_gradient, v_gradient;
  };

  static float dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F); }
  static void add(Vector& sum, float factor, const Vector& term) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
  }

  float scale() const {
    return *static_cast<const float*>(pointers_.at(CudnnTensor::scale)) * (has_defect("cudnn") ? 1.2F : 1);
  }
  std::pair<int64_t, int64_t> seen(const Keys& keys, int64_t query) const {
    return {shape_.window > 0 ? std::max<int64_t>(0, query - shape_.window + 1) : 0,
            shape_.causal ? query + 1 : std::ssize(keys.k)};
  }

  void weigh(const Keys& keys, int64_t row, int64_t head, int64_t token) const {
    const Vector query = load(CudnnTensor::q, row, head, token);
    const auto [first, end] = seen(keys, token);
    double total = 0;
    for (int64_t key = first; key < end; ++key) total += std::exp(double{scale() * dot(query, keys.k[key])});
    const auto row_logsumexp = static_cast<float>(std::log(total));
    Vector out(shape_.head_size);
    for (int64_t key = first; key < end; ++key)
      add(out, std::exp(scale() * dot(query, keys.k[key]) - row_logsumexp), keys.v[key]);
    store(CudnnTensor::out, row, head, token, out);
    store(CudnnTensor::statistics, row, head, token, {row_logsumexp});
  }

  void differentiate(Keys& keys, int64_t row, int64_t head, int64_t token) const {
    const Vector query = load(CudnnTensor::q, row, head, token);
    const Vector out_gradient = load(CudnnTensor::out_gradient, row, head, token);
    const float row_term = dot(out_gradient, load(CudnnTensor::out, row, head, token));
    const float row_logsumexp = load(CudnnTensor::statistics, row, head, token).front();
    Vector gradient(shape_.head_size);
    for (auto [key, end] = seen(keys, token); key < end; ++key) {
      const float weight = std::exp(scale() * dot(query, keys.k[key]) - row_logsumexp);
      const float of_score = scale() * weight * (dot(out_gradient, keys.v[key]) - row_term);
      add(keys.v_gradient[key], weight, out_gradient);
      add(keys.k_gradient[key], of_score, query);
      add(gradient, of_score, keys.k[key]);
    }
    store(CudnnTensor::q_gradient, row, head, token, gradient);
  }

  template <class Number>
  Number number(CudnnTensor list, int64_t index) const {
    const Number* place = static_cast<const Number*>(pointers_.at(list)) + index;
    touch(operation_, Use::read, Kind::device, place, sizeof(Number));
    return *place;
  }

  Tensor vector_at(CudnnTensor tensor, int64_t row, int64_t head, int64_t token, Use use) const {
    const cuda::CudnnLayout layout = layout_of(shape_, tensor);
    const int64_t start = layout.offsets ? number<int64_t>(*layout.offsets, row) : row * layout.strides[0];
    const DType type = tensor == CudnnTensor::statistics ? DType::fp32 : shape_.type;
    const Tensor vector =
        Tensor::dense(pointers_.at(tensor), type, 1, 0)
            .column_range(start + head * layout.strides[1] + token * layout.strides[2], layout.sizes[3]);
    require(head < layout.sizes[1] && layout.strides[3] == 1, "a tensor's layout does not hold its heads");
    touch(operation_, use, Kind::device, vector.data, vector.bytes());
    return vector;
  }
  Vector load(CudnnTensor tensor, int64_t row, int64_t head, int64_t token) const {
    const Tensor from = vector_at(tensor, row, head, token, Use::read);
    Vector values(from.columns);
    widen(values, from.data, from.type);
    return values;
  }
  void store(CudnnTensor tensor, int64_t row, int64_t head, int64_t token, const Vector& values) const {
    const Tensor to = vector_at(tensor, row, head, token, Use::write);
    narrow(to.data, to.type, values);
  }

  const CudnnShape& shape_;
  const Pointers& pointers_;
  const Operation& operation_;
};

class EmulatedGraph final : public cuda::CudnnGraph {
 public:
  EmulatedGraph(const CudnnShape& shape, cudaStream_t stream) : shape_(shape), stream_(stream) {}

  int64_t workspace_bytes() const override {
    return (16 << 10) + (shape_.backward ? 2 * shape_.rows * shape_.heads() * shape_.length * shape_.length : 0);
  }

  void run(const Pointers& pointers, void* workspace) override {
    const bool succeeded = attempt([&] {
      const Operation operation = enqueue(stream_, "cuDNN's attention");
      count_kernel(operation.name, 0);
      for (const auto& [tensor, pointer] : pointers)
        require(tensor == CudnnTensor::scale || reinterpret_cast<uintptr_t>(pointer) % 16 == 0,
                "a tensor is misaligned");
      const DeviceAccess access;
      touch(operation, Use::write, Kind::device, workspace, workspace_bytes());
      std::fill_n(static_cast<std::byte*>(workspace), workspace_bytes(), std::byte{poison});
      const GraphRun graph_run(shape_, pointers, operation);
      for (int64_t row = 0; row < shape_.rows; ++row) {
        for (int64_t key_head = 0; key_head < shape_.key_heads; ++key_head) graph_run.attend(row, key_head);
      }
    });
    if (!succeeded) throw std::runtime_error(fault_message());
  }

 private:
  CudnnShape shape_;
  cudaStream_t stream_;
};

struct EmulatedCudnn final : cuda::Cudnn {
  explicit EmulatedCudnn(cuda::CudnnTarget its_target) : target(std::move(its_target)) {}

  std::unique_ptr<cuda::CudnnGraph> build(const CudnnShape& shape) override {
    const bool is_supported =
        shape.backward ? target.capability == 90 || target.capability == 100 : target.capability >= 80;
    if (!is_supported) refuse_cudnn_shape(shape, target.capability, "no valid engine configs");
    return std::make_unique<EmulatedGraph>(shape, target.stream);
  }

  cuda::CudnnTarget target;
};

}  // namespace
}  // namespace shardwise::emulator

std::unique_ptr<shardwise::cuda::Cudnn> shardwise::cuda::open_cudnn(const CudnnTarget& target) {
  return std::make_unique<emulator::EmulatedCudnn>(target);
}

std::string shardwise::cuda::cudnn_version() { return "(emulated)"; }
