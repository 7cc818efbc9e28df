// shardwise._core: the library's calls and the command line, for Python. _core.pyi has their types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "launch/commands/command_line.h"
#include "launch/run/session.h"
#include "python/bridge.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

namespace nb = nanobind;

// Python converts a path as it does for the system, so names that are not UTF-8 arrive whole.
using Words = std::vector<std::filesystem::path>;

std::vector<std::string> as_strings(const Words& words) { return {words.begin(), words.end()}; }

// Messages quote users' files, whose bytes need not be UTF-8, and whose control characters must not steer a terminal.
nb::object text_for_people(std::string_view text) {
  const std::string safe = printable(text);
  return nb::steal(PyUnicode_DecodeUTF8(safe.data(), std::ssize(safe), "replace"));
}

nb::dict with_metrics(const Metrics& metrics, nb::dict values = {}) {
  for (const auto& [name, value] : metrics) values[name.c_str()] = value;
  return values;
}

template <class... Items>
nb::dict dict_of(Items&&... items) {
  return nb::cast<nb::dict>(nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(std::forward<Items>(items)...));
}

nb::dict step_values(const StepLog& log) {
  using namespace nb::literals;
  nb::dict values =
      dict_of("step"_a = log.step, "loss"_a = log.loss, "grad_norm"_a = log.gradient_norm, "lr"_a = log.learning_rate,
              "tokens_per_s"_a = static_cast<double>(log.tokens) / log.seconds);
  if (log.skipped) values["skipped"] = true;
  return with_metrics(log.terms, values);
}

// Calls emit(kind, values) for each event. The caller keeps `emit` alive, and does not hold the GIL.
Observer observer_for(nb::handle emit) {
  using namespace nb::literals;
  const auto event = [emit](const char* kind, auto make_values) {
    return [=](const auto&... arguments) {
      const nb::gil_scoped_acquire gil;
      try {
        emit(kind, make_values(arguments...));
      } catch (const nb::python_error& error) {
        throw std::runtime_error(error.what());  // The library may keep it after the GIL has gone.
      }
    };
  };
  const auto text = [](const std::string& message) { return dict_of("text"_a = text_for_people(message)); };
  const auto progress = [](const WorkDone& work) {
    constexpr std::array names{"", "tokenising", "evaluating"};
    return dict_of("work"_a = names.at(static_cast<size_t>(work.kind)), "done"_a = work.done, "total"_a = work.total);
  };
  const auto start = [](int64_t last_step, int64_t logging_steps) {
    return dict_of("last_step"_a = last_step, "logging_steps"_a = logging_steps);
  };
  const auto evaluation = [](int64_t step, const Metrics& metrics) {
    return with_metrics(metrics, dict_of("step"_a = step));
  };
  const auto checkpoint = [](int64_t step, const std::string& folder) {
    return dict_of("step"_a = step, "folder"_a = nb::str(nb::cast(std::filesystem::path(folder))));
  };
  return {.on_message = event("message", text),
          .on_warning = event("warning", text),
          .on_progress = event("progress", progress),
          .on_start = event("start", start),
          .on_step = event("step", step_values),
          .on_evaluation = event("evaluation", evaluation),
          .on_checkpoint = event("checkpoint", checkpoint)};
}

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release released;
  return call();
}

nb::dict train_call(Trainer& trainer, const Words& files, const nb::callable& emit) {
  using namespace nb::literals;
  const TrainingResult result =
      without_gil([&] { return trainer.train({as_strings(files)}, nullptr, observer_for(emit)); });
  return dict_of("stopped"_a = result.ending == TrainingResult::Ending::stopped, "step"_a = result.step,
                 "metrics"_a = with_metrics(result.metrics),
                 "final"_a = nb::str(nb::cast(std::filesystem::path(result.final_folder))));
}

nb::dict evaluate_call(Trainer& trainer, const Words& files, const nb::callable& emit) {
  return with_metrics(
      without_gil([&] { return trainer.evaluate({as_strings(files)}, nullptr, observer_for(emit)); }).metrics);
}

nb::dict plan_call(const Bridge& bridge, const Words& files, int ranks, const std::filesystem::path& hardware,
                   bool evaluation, std::optional<int64_t> host_bytes) {
  using namespace nb::literals;
  const PlanResult result = without_gil(
      [&] { return Trainer::plan({as_strings(files)}, nullptr, {ranks, hardware, evaluation, host_bytes}, &bridge); });
  nb::list warnings;
  for (const std::string& warning : result.warnings) warnings.append(text_for_people(warning));
  return dict_of("report"_a = text_for_people(result.report), "json"_a = result.json, "warnings"_a = warnings);
}

int command_line_call(const Bridge& bridge, const Words& arguments, const std::filesystem::path& mpirun,
                      const Words& command) {
  return without_gil([&] {
    std::unique_ptr<Communicator> communicator;
    return run_command_line(as_strings(arguments), {.bridge = &bridge}, communicator,
                            {mpirun, as_strings(command), command.front()});
  });
}

std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// The streams may need the GIL until the session has gone, so Python closes it before it lets go of this.
struct OpenSession {
  Session& operator*() const {
    if (!session) throw Error("the engine has been closed.", /*bad_input=*/true, /*on_all_ranks=*/true);
    return *session;
  }
  Session* operator->() const { return &**this; }

  std::unique_ptr<Session> session;
};

// For Session::save and Session::export_model.
template <auto method>
std::filesystem::path write_with_files(const OpenSession& self, const std::filesystem::path& folder,
                                       const std::map<std::string, nb::bytes>& contents) {
  Session::Files files;
  for (const auto& [name, bytes] : contents) files[name] = as_string(bytes);
  return without_gil([&] { return ((*self).*method)(folder, files); });
}

void bind_session(nb::module_& module) {
  using namespace nb::literals;
  const auto open = [](OpenSession* self, Trainer& trainer, const Words& files, const Bridge& bridge,
                       int64_t example_rows, const nb::callable& emit) {
    new (self) OpenSession{without_gil([&] {
      return std::make_unique<Session>(trainer, Configs{as_strings(files)}, bridge, example_rows, observer_for(emit));
    })};
  };
  nb::class_<OpenSession>(module, "Session")
      .def("__init__", open, nb::keep_alive<1, 2>(), nb::keep_alive<1, 6>())
      .def("close", [](OpenSession& self) { without_gil([&] { self.session.reset(); }); })
      .def("finish", [](const OpenSession& self) { without_gil([&] { self->finish(); }); })
      .def("status",
           [](const OpenSession& self) {
             const Session::Status s = self->status();
             return dict_of("rank"_a = s.rank, "ranks"_a = s.ranks, "micro_batch"_a = s.micro_batch,
                            "accumulation"_a = s.accumulation, "last_step"_a = s.last_step, "seed"_a = s.seed,
                            "step"_a = s.step, "samples"_a = s.samples);
           })
      .def("step", [](const OpenSession& self) { return with_metrics(without_gil([&] { return self->step(); })); })
      .def("evaluate", [](const OpenSession& self,
                          int64_t count) { return with_metrics(without_gil([&] { return self->evaluate(count); })); })
      .def("load",
           [](const OpenSession& self, const std::filesystem::path& folder) {
             return std::filesystem::path(without_gil([&] { return self->load(folder); }));
           })
      .def("save", write_with_files<&Session::save>)
      .def("export", write_with_files<&Session::export_model>);
}

nb::list all_gather_call(Trainer& trainer, const nb::bytes& bytes) {
  const std::string own = as_string(bytes);
  nb::list all;
  for (const std::string& one : without_gil([&] { return Session::all_gather(trainer, own); }))
    all.append(as_bytes(one));
  return all;
}

nb::bytes broadcast_call(Trainer& trainer, const nb::bytes& bytes) {
  const std::string own = as_string(bytes);
  return as_bytes(without_gil([&] { return Session::broadcast(trainer, own); }));
}

void raise_failure(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::tuple arguments = nb::make_tuple(text_for_people(error.what()), error.bad_input(), error.on_all_ranks());
    PyErr_SetObject(static_cast<PyObject*>(type), arguments.ptr());
  }
}

}  // namespace
}  // namespace shardwise

NB_MODULE(_core, module) {  // NOLINT: the macro's own names and casts
  using namespace shardwise;
  PyObject* failure = PyErr_NewException("shardwise._core.Failure", PyExc_RuntimeError, nullptr);
  module.attr("Failure") = nb::handle(failure);
  nb::register_exception_translator(raise_failure, failure);

  nb::class_<Bridge>(module, "Bridge").def(nb::new_([](nb::callable build) {
    return make_python_bridge(std::move(build));
  }));
  nb::class_<Trainer>(module, "Trainer")
      .def(nb::init<const Bridge*>(), nb::keep_alive<1, 2>())
      .def("train", train_call)
      .def("evaluate", evaluate_call)
      .def("all_gather", all_gather_call)
      .def("broadcast", broadcast_call);
  bind_session(module);
  bind_views(module);
  module.def("plan", plan_call, nb::arg("bridge"), nb::arg("files"), nb::arg("ranks"), nb::arg("hardware"),
             nb::arg("evaluation"), nb::arg("host_bytes").none());
  module.def("run_command_line", command_line_call);
}
