#include "runtime/cuda/cudnn/attention.h"

#include <cstring>

#include "runtime/io/text.h"

namespace shardwise::cuda {
namespace {

// A call's rows as cuDNN and move_statistics() want them, in device memory. Tokens count from the call's first.
struct DeviceRows {
  DeviceRows(const Queue& queue, Carver& memory, const CudnnCall& call) {
    const CudnnShape& shape = call.shape;
    // Each list starts at a multiple of 16 bytes.
    const int64_t count = round_up(shape.rows + 1, 4);
    std::vector<int32_t> words(6 * count);
    const auto start_of = [&](int64_t row) {
      return call.row_offsets[std::min<size_t>(row, call.row_offsets.size() - 1)] - call.row_offsets.front();
    };
    for (int64_t row = 0; row <= shape.rows; ++row) {
      words[row] = start_of(row);
      words[count + row] = start_of(row + 1) - start_of(row);
      const std::array elements{start_of(row) * shape.qkv_stride, start_of(row) * shape.out_stride};
      for (int64_t list = 0; list < 2; ++list)
        std::memcpy(&words[2 * ((1 + list) * count + row)], &elements.at(list), sizeof(int64_t));
    }
    starts = memory.take(DType::int32, 1, std::ssize(words)).row<int32_t>();
    lengths = starts + count;
    qkv_offsets = starts + 2 * count;
    out_offsets = starts + 4 * count;
    write_numbers(queue, starts, words);
  }

  int32_t *starts, *lengths;
  void *qkv_offsets, *out_offsets;
};

void check_operands(const CudnnOperands& t, const Attention& attention) {
  if (attention.dropout.probability > 0)
    refuse_cudnn("the model's attention has a dropout, which cuDNN draws otherwise.");
  if (t.qkv.type == DType::fp32 ||
      !std::ranges::all_of(std::array{t.out, t.qkv, t.qkv_gradient, t.out_gradient}, has_aligned_rows) ||
      (t.qkv_gradient && (t.qkv_gradient.stride != t.qkv.stride || t.out_gradient.stride != t.out.stride)))
    refuse_cudnn("cuDNN needs 16-bit tensors whose rows are aligned to 16 bytes, and gradients with the same strides.");
}

}  // namespace

CudnnShape cudnn_shape_of(const CudnnOperands& tensors, const Attention& attention) {
  return {.key_heads = attention.key_heads(),
          .group = attention.group,
          .head_size = attention.head_size(tensors.qkv),
          .backward = static_cast<bool>(tensors.qkv_gradient),
          .type = tensors.qkv.type,
          .qkv_stride = tensors.qkv.stride,
          .out_stride = tensors.out.stride,
          .window = attention.window > 0 ? attention.reach() : 0,
          .causal = attention.causal};
}

CudnnGraph& CudnnAttention::graph_for(const CudnnShape& shape) {
  if (const auto found = graphs_.find(shape); found != graphs_.end()) return *found->second;
  std::unique_ptr<CudnnGraph> graph = library_->build(shape);
  if (graph->workspace_bytes() > shape.library_bytes()) {
    refuse_cudnn(fmt::format("cuDNN {} asks for {} of workspace, where {} is planned.", cudnn_version(),
                             format_bytes(graph->workspace_bytes()), format_bytes(shape.library_bytes())));
  }
  return *(graphs_[shape] = std::move(graph));
}

void CudnnAttention::run(const Queue& queue, const Tensor& workspace, const CudnnOperands& tensors,
                         const Attention& attention) {
  check_operands(tensors, attention);
  float scale = attention.scale;
  for (const CudnnCall& call :
       divide_into_calls(cudnn_shape_of(tensors, attention), attention.row_offsets, workspace.bytes())) {
    const CudnnShape& shape = call.shape;
    CudnnGraph& graph = graph_for(shape);
    Carver memory(workspace);
    const DeviceRows rows(queue, memory, call);
    const Tensor statistics = memory.take(DType::fp32, shape.rows * shape.heads(), shape.length);
    const Tensor of_library = memory.take(DType::byte, 1, shape.library_bytes());
    const auto at = [&](const Tensor& tensor, int64_t head) -> void* {
      return tensor.column_range(head * shape.head_size, 0).row(call.row_offsets.front());
    };
    for (int64_t key_head = 0; key_head < attention.key_heads(); key_head += shape.key_heads) {
      const int64_t head = key_head * shape.group;
      const int64_t k_head = attention.heads + key_head;
      const int64_t v_head = k_head + attention.key_heads();
      std::map<CudnnTensor, void*> pointers{{CudnnTensor::q, at(tensors.qkv, head)},
                                            {CudnnTensor::k, at(tensors.qkv, k_head)},
                                            {CudnnTensor::v, at(tensors.qkv, v_head)},
                                            {CudnnTensor::out, at(tensors.out, head)},
                                            {CudnnTensor::statistics, statistics.data},
                                            {CudnnTensor::lengths, rows.lengths},
                                            {CudnnTensor::qkv_offsets, rows.qkv_offsets},
                                            {CudnnTensor::out_offsets, rows.out_offsets},
                                            {CudnnTensor::scale, &scale}};
      const Tensor logsumexp =
          tensors.logsumexp.row_range(call.row_offsets.front(), 0).column_range(head, shape.heads());
      if (shape.backward) {
        pointers.insert({{CudnnTensor::q_gradient, at(tensors.qkv_gradient, head)},
                         {CudnnTensor::k_gradient, at(tensors.qkv_gradient, k_head)},
                         {CudnnTensor::v_gradient, at(tensors.qkv_gradient, v_head)},
                         {CudnnTensor::out_gradient, at(tensors.out_gradient, head)}});
        move_statistics(queue, statistics, logsumexp, rows.starts, /*to_cudnn=*/true);
      }
      graph.run(pointers, of_library.data);
      if (!shape.backward) move_statistics(queue, statistics, logsumexp, rows.starts, /*to_cudnn=*/false);
    }
  }
}

}  // namespace shardwise::cuda
