#include "python/bridge.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "runtime/error.h"
#include "runtime/numerics/elements.h"

namespace shardwise {
namespace {

namespace nb = nanobind;

// Python's exceptions become the library's, since those may be kept after the GIL has gone. Any but an InputError
// brings its traceback along.
template <class Call>
auto in_python(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    const nb::object errors = nb::module_::import_("shardwise._errors");
    const auto text = nb::cast<std::string>(errors.attr("describe")(error.value()));
    if (error.matches(errors.attr("InputError"))) throw InputError(text);
    throw std::runtime_error(text);
  }
}

// A Python object that any thread may let go of.
using Held = std::shared_ptr<nb::object>;
Held hold(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

Json json_from(const nb::object& text) { return parse_own_json(nb::cast<std::string>(text)); }

// An address and a number of bytes, or None.
nb::object memory_of(const void* data, int64_t bytes) {
  if (data == nullptr) return nb::none();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(data), bytes);
}
nb::object memory_of(const Tensor& tensor) { return memory_of(tensor.data, tensor.bytes()); }

template <class Range, class Convert = std::identity>
nb::list list_of(const Range& range, const Convert& convert = {}) {
  nb::list all;
  for (const auto& item : range) all.append(convert(item));
  return all;
}

// The keyword arguments of _bridge/call.py.
nb::dict arguments_of(const BridgedPass& call) {
  const Pass& pass = call.pass;
  const auto by_name = [](const auto& tensors, const auto& name_of_entry) {
    nb::dict all;
    for (size_t index = 0; index < tensors.size(); ++index) all[name_of_entry(index)] = memory_of(tensors[index]);
    return all;
  };
  const auto parameter_name = [&](size_t index) { return call.names[index].c_str(); };
  const auto with_all_room = [&](const Tensor& tensor) {
    return memory_of(tensor.row_range(0, pass.storage.most_tokens));
  };
  nb::dict inputs;
  for (const auto& [name, tensor] : pass.batch.inputs.tensors) inputs[std::string(name).c_str()] = memory_of(tensor);

  nb::dict all;
  all["unit"] = call.unit;
  all["phase"] = std::array{"evaluate", "forward", "backward"}.at(static_cast<size_t>(pass.storage.phase));
  all["recomputes"] = call.recomputes;
  all["weights"] = by_name(pass.weights, parameter_name);
  all["gradients"] = by_name(pass.gradients, parameter_name);
  all["inputs"] = inputs;
  all["input"] = with_all_room(pass.input);
  all["output"] = with_all_room(pass.output);
  all["output_gradient"] = memory_of(pass.output_gradient);
  all["sums"] = list_of(call.sums, [](const Tensor& sum) { return memory_of(sum); });
  all["term_gradients"] = list_of(pass.terms, [](const TermSum& term) { return term.gradient; });
  all["row_offsets"] = list_of(pass.batch.row_offsets);
  all["sample_rows"] = list_of(pass.batch.sample_rows);
  all["samples"] = list_of(pass.batch.samples);
  all["noise_key"] = pass.batch.noise_key;
  all["most_tokens"] = pass.storage.most_tokens;
  all["efficient_rows"] = pass.storage.efficient_rows;
  all["stream"] = reinterpret_cast<uintptr_t>(pass.kernels.gpu_stream());
  return all;
}

class PythonModule final : public BridgedModule {
 public:
  explicit PythonModule(nb::object module) : module_(hold(std::move(module))) {}

  Json outline() const override {
    return in_python([&] { return json_from(method("outline")()); });
  }
  Json footprints(const std::string& tuning, DType type, int64_t row_length, bool recomputes) const override {
    return in_python([&] { return json_from(method("footprints")(tuning, type_name(type), row_length, recomputes)); });
  }
  void configure(const TorchOptions& options) const override {
    in_python([&] { method("configure")(options.gpu, options.threads, options.reproducible, options.tf32); });
  }
  void run(const BridgedPass& call) const override {
    in_python([&] { method("run")(call.tuning, type_name(call.pass.storage.type), arguments_of(call)); });
  }
  void open(const Json& stored) const override {
    in_python([&] { method("open")(json_text(stored)); });
  }
  Json stored_form() const override {
    return in_python([&] { return json_from(method("stored_form")()); });
  }
  void read(const std::string& parameter, uint64_t seed, int64_t first, std::span<float> values) const override {
    in_python([&] { method("read")(parameter, seed, first, memory_of_floats(values)); });
  }
  std::string bytes_of(const std::string& tensor, uint64_t seed) const override {
    return in_python([&] {
      const auto bytes = nb::cast<nb::bytes>(method("bytes_of")(tensor, seed));
      return std::string(bytes.c_str(), bytes.size());
    });
  }
  void convert_for_files(Tensors& parameters, const StoredSink& sink) const override {
    in_python([&] {
      nb::dict own;
      for (const auto& [name, values] : parameters) own[name.c_str()] = memory_of_floats(values);
      for (const nb::handle item : method("convert_for_files")(own)) {
        const auto values = nb::cast<nb::ndarray<const float, nb::c_contig, nb::device::cpu>>(item[1]);
        sink(nb::cast<std::string>(item[0]), {values.data(), values.size()});
      }
    });
  }

 private:
  static std::string type_name(DType type) { return std::string(name_of(type)); }
  static nb::object memory_of_floats(std::span<const float> values) {
    return memory_of(values.data(), static_cast<int64_t>(values.size_bytes()));
  }
  nb::object method(const char* name) const { return module_->attr(name); }

  Held module_;
};

class PythonBridge final : public Bridge {
 public:
  explicit PythonBridge(nb::object build) : build_(hold(std::move(build))) {}

  std::shared_ptr<const BridgedModule> build(const ModuleRequest& request) const override {
    const Json values = {{"config", request.config},     {"overrides", request.overrides},
                         {"is_fresh", request.is_fresh}, {"trusts_remote_code", request.trusts_remote_code},
                         {"classes", request.classes},   {"drops", request.drops}};
    return in_python([&] { return std::make_shared<PythonModule>((*build_)(json_text(values), request.folder)); });
  }

 private:
  Held build_;
};

}  // namespace

std::unique_ptr<Bridge> make_python_bridge(nb::object build) {
  return std::make_unique<PythonBridge>(std::move(build));
}

void bind_views(nb::module_& module) {
  const auto view = [](uintptr_t address, size_t bytes, std::optional<int> gpu) {
    return nb::ndarray<nb::pytorch, uint8_t>(reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
                                             {bytes}, {}, {}, nb::dtype<uint8_t>(),
                                             gpu ? nb::device::cuda::value : nb::device::cpu::value, gpu.value_or(0));
  };
  module.def("view", view, nb::arg("address"), nb::arg("bytes"), nb::arg("gpu").none(), nb::rv_policy::reference);
}

}  // namespace shardwise
