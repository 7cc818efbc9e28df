#include "sharding/optimizer/update_writer.h"

#include "runtime/error.h"
#include "runtime/plan/step_arguments.h"

namespace shardwise {
namespace {

std::vector<ParameterRun> parameter_runs(const Model& model, const TensorRuns& runs) {
  std::vector<ParameterRun> all;
  for (const TensorRun& run : runs) {
    const Parameter& parameter = model.parameters[run.tensor];
    all.push_back({&parameter, run.tensor, run.element, run.offset,
                   std::clamp<int64_t>(parameter.elements() - run.element, 0, run.count), run.count});
  }
  return all;
}

}  // namespace

UpdateShare UpdateShare::slice(int64_t first, int64_t count) const {
  UpdateShare part{master ? master.slice(first, count) : master,
                   gradient.slice(first, count),
                   weights.slice(first, count),
                   {},
                   sliced(runs, first, count)};
  for (const auto& [values, block] : states) {
    expect(first % block == 0 && count % block == 0, "a slice cuts through a block of the optimizer's state");
    part.states.push_back({values.slice(first / block, count / block), block});
  }
  return part;
}

UpdateWriter::UpdateWriter(Plan& plan, DiskStaging& disk, const Model& model, int64_t slice, const Verdicts& verdicts)
    : plan_(plan),
      disk_(disk),
      model_(model),
      slice_(slice),
      verdicts_(verdicts),
      weights_on_device_(plan, Space::device, Purpose::workspace),
      weights_on_host_(plan, Space::host, Purpose::workspace) {}

void UpdateWriter::write(const Optimizer& optimizer, std::string bucket_name, UpdateShare share) {
  name_ = std::move(bucket_name);
  share_ = std::move(share);
  optimizer.write_ops(*this);
}

void UpdateWriter::write_fused(std::string bucket_name, UpdateShare share, Space home,
                               std::function<void(const UpdateSlice&, const FusedUpdate&)> call) {
  name_ = std::move(bucket_name);
  share_ = std::move(share);
  write_slices({std::move(call), std::min(home, Space::host)});
}

void UpdateWriter::fused(std::function<void(const UpdateSlice&, const FusedUpdate&)> call) {
  write_slices({std::move(call), std::min(share_.gradient.space, Space::host)});
}

void UpdateWriter::on_host(std::function<void(const UpdateSlice&)> call) {
  if (share_.master.type != DType::fp32)
    refuse("this optimizer needs master weights in fp32. Switch bf16.bf16_master_weights_and_grads off.");
  const auto update = [call = std::move(call)](const UpdateSlice& slice, const FusedUpdate& fused) {
    if (fused.verdict->skip == 0) {
      for (float& value : std::span(slice.gradient.row<float>(), slice.gradient.columns))
        value *= fused.verdict->factor;
      call(slice);
    }
    if (fused.weights) fused.kernels.convert(fused.weights, slice.master);
  };
  write_slices({update, Space::host, /*writes_gradient=*/true});
}

void UpdateWriter::write_slices(const Kernel& kernel) {
  const std::array spaces{share_.master ? share_.master.space : kernel.space, share_.gradient.space,
                          share_.weights.space};
  if (std::ranges::count(spaces, kernel.space) == std::ssize(spaces)) return write_op(kernel, share_);
  const bool uses_disk = std::ranges::count(spaces, Space::disk) > 0;
  for_slices(share_.gradient.count, uses_disk ? disk_.slice() : slice_,
             [&](int64_t first, int64_t count) { write_slice(kernel, share_.slice(first, count)); });
}

// Brings the slice's arrays to where the kernel runs, updates them, and sends them back.
void UpdateWriter::write_slice(const Kernel& kernel, UpdateShare part) {
  const Region weights = part.weights;
  const bool weights_are_master = weights == part.master;
  std::vector<Region*> arrays;
  if (part.master) arrays.push_back(&part.master);
  for (UpdateShare::State& state : part.states) arrays.push_back(&state.values);
  arrays.push_back(&part.gradient);

  std::vector<DiskPair> reads;
  std::vector<DiskPair> writes;
  std::vector<std::pair<Region, Region>> returns;  // to the device, and from the host
  for (size_t index = 0; index < arrays.size(); ++index) {
    Region& array = *arrays[index];
    const Region home = array;
    const bool changes = &array != &part.gradient;
    if (home.space == Space::disk) {
      array = disk_.next(home.type, home.count);
      reads.push_back({home, array});
      if (changes) writes.push_back(reads.back());
    } else if (home.space != kernel.space) {
      while (arrays_on_host_.size() <= index) arrays_on_host_.emplace_back(plan_, Space::host, Purpose::workspace);
      array = arrays_on_host_[index].next(home.type, home.count);
      copy(plan_, "fetch state of " + name_, array, home);
      if (changes) returns.emplace_back(home, array);
    }
  }
  const bool weights_travel = !weights_are_master && weights.space != kernel.space;
  const bool is_on_host = kernel.space == Space::host;
  if (weights_are_master) {
    part.weights = part.master;
  } else if (weights_travel && is_on_host && (!reads.empty() || weights.space == Space::disk)) {
    part.weights = disk_.next(weights.type, weights.count);
  } else if (weights_travel) {
    part.weights = (is_on_host ? weights_on_host_ : weights_on_device_).next(weights.type, weights.count);
  }

  disk_.read("read state of " + name_, reads);
  write_op(kernel, part);
  if (weights_travel) disk_.copy("return weights of " + name_, weights, part.weights);
  for (const auto& [to, from] : returns) copy(plan_, "return state of " + name_, to, from);
  disk_.write("write state of " + name_, writes);
}

void UpdateWriter::write_op(const Kernel& kernel, const UpdateShare& part) {
  const Region verdict = kernel.space == Space::device ? verdicts_.on_device : verdicts_.on_host;
  const Region weights = part.weights == part.master ? Region{} : part.weights;
  Op op{.name = "update " + name_,
        .stream = home_stream(kernel.space),
        .reads = {part.master, part.gradient, verdict},
        .writes = {part.master, weights, kernel.writes_gradient ? part.gradient : Region{}},
        .cost = {.bytes = 2 * part.master.bytes() + part.gradient.bytes() + weights.bytes()}};
  for (const UpdateShare::State& state : part.states) {
    op.reads.push_back(state.values);
    op.writes.push_back(state.values);
    op.cost.bytes += 2 * state.values.bytes();
  }
  op.call = [call = kernel.call, master = part.master, gradient = part.gradient, states = part.states, weights, verdict,
             runs = parameter_runs(model_, part.runs)](const Launch& launch) {
    const auto& step = launch.arguments<StepArguments>();
    UpdateSlice slice{launch[master], launch[gradient], {}, runs, step.learning_rate, step.update};
    for (const UpdateShare::State& state : states) slice.states.push_back(launch[state.values]);
    const FusedUpdate fused{launch.kernels, launch[verdict].row<GradientVerdict>(), launch[weights],
                            child_key(step.rounding_key, 0)};
    step.failure->attempt([&] { call(slice, fused); });
  };
  plan_.add(std::move(op));
}

}  // namespace shardwise
