#include "runtime/cuda/cudnn/library.h"

#include <dlfcn.h>

#include "runtime/cuda/versions.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

// The frontend looks cuDNN's functions up in this.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace shardwise::cuda {
namespace {

namespace frontend = cudnn_frontend;
using Operand = std::shared_ptr<frontend::graph::Tensor_attributes>;

void load_cudnn() {
  if (frontend::cudnn_dlhandle == nullptr) frontend::cudnn_dlhandle = ::dlopen("libcudnn.so.9", RTLD_NOW);
  if (frontend::cudnn_dlhandle != nullptr) return;
  refuse_cudnn(
      fmt::format("cuDNN 9 does not load: {}.\nPyTorch brings it, in site-packages/nvidia/cudnn/lib. Add its "
                  "folder to LD_LIBRARY_PATH.",
                  ::dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc keeps the message per thread
}

class FrontendGraph final : public CudnnGraph {
 public:
  FrontendGraph(const CudnnShape& shape, const CudnnTarget& target, cudnnHandle_t handle)
      : shape_(shape), capability_(target.capability), handle_(handle) {
    graph_.set_io_data_type(shape.type == DType::bf16 ? frontend::DataType_t::BFLOAT16 : frontend::DataType_t::HALF)
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT)
        .set_sm_version(target.capability);
    if (handle == nullptr) {
      const auto properties = std::make_shared<frontend::DeviceProperties>();
      require(properties->deserialize(
          {target.properties.c_str(), target.properties.c_str() + target.properties.size() + 1}));
      graph_.set_device_properties(properties);
    }
    shape.backward ? add_backward() : add_forward();
    require(graph_.validate());
    require(handle != nullptr ? graph_.build_operation_graph(handle) : graph_.build_operation_graph());
    require(graph_.create_execution_plans({frontend::HeurMode_t::A}));
    require(graph_.check_support());
    require(graph_.build_plans());
  }

  int64_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  void run(const std::map<CudnnTensor, void*>& tensors, void* workspace) override {
    std::unordered_map<int64_t, void*> by_number;
    for (const auto& [tensor, pointer] : tensors) by_number[static_cast<int64_t>(tensor)] = pointer;
    if (frontend::error_t result = graph_.execute(handle_, by_number, workspace); result.is_bad())
      throw std::runtime_error("attention failed in cuDNN: " + result.get_message());
  }

 private:
  void require(frontend::error_t result) const {
    constexpr size_t longest_reason = 600;
    if (result.is_bad()) refuse_cudnn_shape(shape_, capability_, result.get_message().substr(0, longest_reason));
  }

  void describe(const Operand& operand, CudnnTensor tensor) {
    using enum CudnnTensor;
    const CudnnLayout layout = layout_of(shape_, tensor);
    operand->set_uid(static_cast<int64_t>(tensor))
        .set_dim({layout.sizes.begin(), layout.sizes.end()})
        .set_stride({layout.strides.begin(), layout.strides.end()});
    if (layout.offsets) operand->set_ragged_offset(input(*layout.offsets));
    if (tensor == statistics || tensor == scale) operand->set_data_type(frontend::DataType_t::FLOAT);
    if (tensor == lengths) operand->set_data_type(frontend::DataType_t::INT32);
    if (tensor == qkv_offsets || tensor == out_offsets) operand->set_data_type(frontend::DataType_t::INT64);
    if (tensor == scale) operand->set_is_pass_by_value(true);
  }
  Operand input(CudnnTensor tensor) {
    if (!inputs_.contains(tensor)) describe(inputs_[tensor] = graph_.tensor({}), tensor);
    return inputs_[tensor];
  }
  void output(const Operand& operand, CudnnTensor tensor) {
    operand->set_output(true);
    describe(operand, tensor);
  }

  template <class Attributes>
  Attributes with_mask(Attributes attributes) {
    attributes.set_attn_scale(input(CudnnTensor::scale))
        .set_padding_mask(true)
        .set_seq_len_q(input(CudnnTensor::lengths))
        .set_seq_len_kv(input(CudnnTensor::lengths));
    if (shape_.causal) attributes.set_diagonal_band_right_bound(0);
    if (shape_.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(shape_.window));
    return attributes;
  }

  void add_forward() {
    using enum CudnnTensor;
    const auto results = graph_.sdpa(input(q), input(k), input(v),
                                     with_mask(frontend::graph::SDPA_attributes().set_generate_stats(true)));
    output(results[0], out);
    output(results[1], statistics);
  }

  void add_backward() {
    using enum CudnnTensor;
    const auto results =
        graph_.sdpa_backward(input(q), input(k), input(v), input(out), input(out_gradient), input(statistics),
                             with_mask(frontend::graph::SDPA_backward_attributes().set_deterministic_algorithm(true)));
    output(results[0], q_gradient);
    output(results[1], k_gradient);
    output(results[2], v_gradient);
  }

  CudnnShape shape_;
  int capability_;
  cudnnHandle_t handle_;
  frontend::graph::Graph graph_;
  std::map<CudnnTensor, Operand> inputs_;
};

class FrontendCudnn final : public Cudnn {
 public:
  explicit FrontendCudnn(CudnnTarget target) : target_(std::move(target)) {
    load_cudnn();
    if (!target_.properties.empty()) return;
    if (frontend::detail::create_handle(&handle_) != CUDNN_STATUS_SUCCESS ||
        frontend::detail::set_stream(handle_, target_.stream) != CUDNN_STATUS_SUCCESS)
      refuse_cudnn(
          fmt::format("cuDNN {} does not start: {}", cudnn_version(), frontend::detail::get_last_error_string_()));
  }
  FrontendCudnn(const FrontendCudnn&) = delete;
  FrontendCudnn& operator=(const FrontendCudnn&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the frontend throws only for a function that cuDNN lacks
  ~FrontendCudnn() override {
    if (handle_ != nullptr) frontend::detail::destroy_handle(handle_);
  }

  std::unique_ptr<CudnnGraph> build(const CudnnShape& shape) override {
    return std::make_unique<FrontendGraph>(shape, target_, handle_);
  }

 private:
  CudnnTarget target_;
  cudnnHandle_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Cudnn> open_cudnn(const CudnnTarget& target) { return std::make_unique<FrontendCudnn>(target); }

std::string cudnn_version() {
  load_cudnn();
  return library_version(frontend::detail::get_backend_version());
}

}  // namespace shardwise::cuda
