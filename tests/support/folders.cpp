#include "support/folders.h"

#include <cstdlib>
#include <fstream>

#include "runtime/error.h"
#include "runtime/io/safetensors.h"

namespace shardwise {

std::string built_path(const char* variable, const char* in_build) {
  return environment(variable).empty() ? in_build : environment(variable);
}

Path fixtures() { return built_path("TEST_FIXTURES", FIXTURES); }

// With a space in its name, as users' folders have.
Scratch::Scratch() {
  std::string name = (std::filesystem::temp_directory_path() / "shardwise test-XXXXXX").string();
  expect(::mkdtemp(name.data()) != nullptr, "cannot make a scratch folder");
  path_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

Path Scratch::write(const Path& name, std::string_view content) const {
  create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << content;
  return path_ / name;
}

Path Scratch::copy(const Path& folder, const Path& name) const {
  std::filesystem::copy(folder, path_ / name, std::filesystem::copy_options::recursive);
  return path_ / name;
}

std::string text_of(const Path& path) { return read_file(path, 1 << 30); }

SavedTensors load_tensors(const Path& folder) {
  SavedTensors tensors;
  for (const auto& [name, stored] :
       open_safetensors(folder / (exists(folder / "adapter_model.safetensors") ? "adapter_model.safetensors"
                                                                               : "model.safetensors"))) {
    tensors[name] = {stored.shape, std::vector<float>(Parameter{.shape = stored.shape}.elements())};
    stored.read(0, tensors[name].values);
  }
  return tensors;
}

void save_tensors(const Path& file, const SavedTensors& tensors, std::string_view type) {
  std::vector<Parameter> parameters;
  for (const auto& [name, tensor] : tensors) parameters.push_back({name, tensor.shape});
  SafetensorsWriter writer(file, parameters, type == "fp32" ? DType::fp32 : DType::bf16);
  int index = 0;
  for (const auto& [name, tensor] : tensors) writer.write(index++, 0, tensor.values);
  writer.finish();
}

}  // namespace shardwise
