#include "models/hf/bitsandbytes.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace shardwise {
namespace {

// Takes out a tensor that must have `count` elements, each an fp32 number or a byte.
StoredTensor take_companion(std::map<std::string, StoredTensor>& stored, const std::string& name, DType type,
                            int64_t count, const Path& file) {
  const auto found = stored.extract(name);
  if (!found) refuse("{}: lacks {}, which bitsandbytes stores with a quantised weight.", file.string(), name);
  const char* type_name = type == DType::fp32 ? "F32" : "U8";
  if (found.mapped().type_name != type_name || found.mapped().bytes != count * size_of(type))
    refuse("{}: {} must be {} values of type {}.", file.string(), name, count, type_name);
  return found.mapped();
}

std::vector<float> all_values(const StoredTensor& tensor) {
  std::vector<float> values(tensor.bytes / size_of(DType::fp32));
  tensor.read(0, values);
  return values;
}

}  // namespace

std::optional<std::vector<std::string>> read_quantization_config(ConfigFile& file) {
  constexpr const char* key = "quantization_config";
  if (!file.given(key)) return std::nullopt;
  const Json config = file.values()[key];
  const bool is_nf4 = config.is_object() && config.value("quant_method", Json("bitsandbytes")) == "bitsandbytes" &&
                      config.value("load_in_4bit", Json()) == true &&
                      config.value("bnb_4bit_quant_type", Json()) == "nf4";
  if (!is_nf4 || file.overridden(key)) {
    file.reject(key,
                "the only quantised folders that shardwise reads are bitsandbytes' NF4. Use the model that "
                "this one came from, and set quantization to nf4.");
  }
  std::vector<std::string> skipped;
  for (const Json& module : config.value("llm_int8_skip_modules", Json())) {
    if (!module.is_string()) file.reject(key, "its llm_int8_skip_modules must be a list of names.");
    skipped.push_back(module);
  }
  file.remove(key);
  return skipped;
}

std::optional<StoredNf4> StoredNf4::take(std::map<std::string, StoredTensor>& stored, const std::string& name) {
  if (!stored.contains(name)) return std::nullopt;
  const auto described = stored.extract(name + ".quant_state.bitsandbytes__nf4");
  if (!described) return std::nullopt;
  const StoredTensor& text = described.mapped();
  const Path& file = text.file.path();
  const std::string source = fmt::format("{}: {}", file.string(), described.key());
  const Json values = parse_json(text.file.read(text.offset, std::min<int64_t>(text.bytes, 1 << 16)), source);
  if (!values.is_object()) refuse("{} is {}, not an object.", source, shown(values));
  JsonReader state(values, source + ": ");

  const std::vector<int64_t> shape =
      state.get("shape", rules::list_of(rules::whole(1, 1 << 24), 2, 2, "it must be two sizes."));
  const int64_t elements = shape[0] * shape[1];
  const int64_t block = state.get("blocksize", rules::whole(1, 1 << 24));
  if (block % Nf4Block::elements != 0) state.reject("blocksize", "shardwise reads only multiples of 64.");
  const int64_t scales = divide_up(elements, block);
  const bool is_nested = state.given("nested_blocksize");

  StoredNf4 tensor(stored.extract(name).mapped(),
                   take_companion(stored, name + ".absmax", is_nested ? DType::byte : DType::fp32, scales, file));
  tensor.shape_ = shape;
  tensor.block_elements_ = block;
  // With a wider bnb_4bit_quant_storage, the same bytes are padded to a whole element.
  if (const int64_t spare = tensor.codes_.bytes - divide_up(elements, 2); spare < 0 || spare >= 4)
    refuse("{}: {} has {} bytes, which does not fit its shape {} in NF4.", file.string(), name, tensor.codes_.bytes,
           shown(shape));
  if (!std::ranges::equal(all_values(take_companion(stored, name + ".quant_map", DType::fp32, nf4_levels.size(), file)),
                          nf4_levels))
    refuse("{}: {}.quant_map does not hold the levels of NF4.", file.string(), name);
  if (!is_nested) return tensor;
  const int64_t group = state.get("nested_blocksize", rules::whole(1, 1 << 24));
  tensor.nested_ = {take_companion(stored, name + ".nested_absmax", DType::fp32, divide_up(scales, group), file),
                    all_values(take_companion(stored, name + ".nested_quant_map", DType::fp32, 256, file)), group,
                    state.get("nested_offset", rules::between(0, 1e38)).get<float>()};
  return tensor;
}

std::vector<float> StoredNf4::read_scales(int64_t first, int64_t count) const {
  std::vector<float> scales(count);
  if (!nested_) {
    scales_.read(first, scales);
    return scales;
  }
  std::vector<uint8_t> codes(count);
  scales_.file.read_at(scales_.offset + first, std::as_writable_bytes(std::span(codes)));
  const int64_t first_group = first / nested_->group;
  std::vector<float> groups(divide_up(first + count, nested_->group) - first_group);
  nested_->scales.read(first_group, groups);
  for (int64_t i = 0; i < count; ++i)
    scales[i] = nested_->map[codes[i]] * groups[(first + i) / nested_->group - first_group] + nested_->offset;
  return scales;
}

void StoredNf4::read_blocks(int64_t first, std::span<Nf4Block> blocks) const {
  const int64_t count = std::ssize(blocks) * Nf4Block::elements;
  const int64_t first_scale = first / block_elements_;
  const std::vector<float> scales = read_scales(first_scale, divide_up(first + count, block_elements_) - first_scale);
  std::vector<std::byte> codes(count / 2);
  codes_.file.read_at(codes_.offset + first / 2, std::span(codes).first(std::min(count / 2, codes_.bytes - first / 2)));
  for (int64_t done = 0; Nf4Block & block : blocks) {
    block.scale = scales[(first + done) / block_elements_ - first_scale];
    std::memcpy(block.codes.data(), &codes[done / 2], sizeof(block.codes));
    done += Nf4Block::elements;
  }
}

void StoredNf4::read(int64_t first, std::span<float> values) const {
  const int64_t before = first % Nf4Block::elements;
  std::vector<float> whole(before + values.size());
  std::vector<Nf4Block> blocks(nf4_blocks(std::ssize(whole)));
  read_blocks(first - before, blocks);
  dequantize_nf4(whole, blocks);
  std::copy(whole.begin() + before, whole.end(), values.begin());
}

}  // namespace shardwise
