// The choice of a device, selftest, and what goes wrong around a GPU.
#include <fmt/format.h>

#include <sstream>

#include "e2e/program.h"
#include "launch/hardware/hardware.h"
#include "sharding/thread_ranks.h"
#include "support/back_end.h"
#include "support/catch.h"

namespace shardwise {
namespace {

struct ListedGpus final : CudaModule {
  std::string versions() const override { return ""; }
  std::vector<Gpu> gpus() const override { return list; }
  std::unique_ptr<GpuDevice> open(const Gpu& /*gpu*/, std::unique_ptr<Device> /*host*/) const override { return {}; }

  std::vector<Gpu> list;
};

// Each rank's GPU, or -1. `visible` has each rank's GPUs by their numbers on its host.
std::vector<int> chosen(const std::vector<int>& hosts, const std::vector<std::vector<int>>& visible) {
  std::vector<int> indices(hosts.size());
  on_ranks(
      static_cast<int>(hosts.size()),
      [&](Communicator& all) {
        ListedGpus module;
        for (const int number : visible[all.rank()]) {
          module.list.push_back(
              {static_cast<int>(module.list.size()), "", fmt::format("{}/{}", hosts[all.rank()], number), 80});
        }
        const Settings settings(std::vector<Source>{});
        const CudaSource source{[] { return ""; }, [&]() -> const CudaModule& { return module; }};
        indices[all.rank()] = claim_hardware(settings, source, all).gpu.value_or(Gpu{-1}).index;
      },
      Hosts(std::vector<uint64_t>(hosts.begin(), hosts.end())));
  return indices;
}

// One step, unless `assignments` say otherwise.
Exit train_under(const Words& launch, const Words& assignments) {
  const Scratch scratch;
  Words command = launch + Words{"train", "tied/config.json"};
  for (const std::string& assignment :
       Words{"max_steps=1", "scheduler=null", "output_dir=" + scratch.path().string()} + assignments) {
    command = command + Words{"--set", assignment};
  }
  return run_process(command);
}

void check_trained(const Exit& exit, std::initializer_list<std::string> parts) {
  INFO(exit.output);
  CHECK(exit.status == 0);
  check_mentions(exit.output, parts);
}

}  // namespace

TEST_CASE("a rank takes the GPU of its local rank or the only one that it sees") {
  const std::vector<std::vector<int>> both(4, {0, 1});
  CHECK(chosen({0, 0, 1, 1}, both) == std::vector{0, 1, 0, 1});
  CHECK(chosen({0, 1, 0, 1}, both) == std::vector{0, 0, 1, 1});
  CHECK(chosen({0, 0, 1, 1}, {{0}, {1}, {0}, {1}}) == std::vector{0, 0, 0, 0});
  // If one rank is left without a GPU of its own, none takes one.
  CHECK(chosen({0, 0, 1, 1}, {{0}, {1}, {1}, {1}}) == std::vector{-1, -1, -1, -1});
  CHECK(chosen({0, 0, 0, 1}, both) == std::vector{-1, -1, -1, -1});
}

TEST_CASE("without a GPU auto takes the CPU and cuda is refused") {
  const Exit hidden = train_under(launcher(2), {});
  check_trained(hidden, {"device     cpu", "chosen since CUDA_VISIBLE_DEVICES hides"});
  CHECK(occurrences(hidden.output, "runs on the CPU") == 0);
  check_refused(train_under(launcher(2), {"device=cuda"}), {"device is \"cuda\"", "CUDA_VISIBLE_DEVICES"});
  check_refused(train_under(launcher_with_odd_rank(R"(set -- "$@" --set device=cpu)"), {}), {"same configs"});
  check_trained(run_process(launcher(0) + Words{"plan", "tied/config.json", "--set", "device=cuda"}),
                {"device     cuda"});
}

TEST_CASE("selftest passes on the CPU and takes no other keys") {
  check_trained(run_process(launcher(3) + Words{"selftest"}), {"all-to-all", "stage 3", "All ", " checks passed"});
  check_refused(run_process(launcher(0) + Words{"selftest", "--set", "seed=1"}), {"seed"});
}

TEST_CASE("selftest passes on GPUs", "[.gpu][several ranks]") {
  check_trained(run_process(launcher(2) + Words{"selftest", "--set", "device=cuda"}), {"NCCL", " checks passed"});
}

TEST_CASE("a broken driver or a missing module leaves the CPU", "[.module]") {
  const Words with_driver{"env", "--unset=CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH=" + environment("TEST_DRIVER")};
  check_trained(train_under(with_driver + launcher(0), {}), {"device     cpu", "warning: there is an NVIDIA driver"});
  check_refused(train_under(with_driver + launcher(0), {"device=cuda"}), {"driver"});

  const Scratch scratch;
  const Words moved = with_driver + Words{scratch / "shardwise"};
  copy_file(Path(launcher(0).front()), scratch / "shardwise");
  check_trained(train_under(moved, {}), {"lacks libshardwise_cuda.so"});
  scratch.write("libshardwise_cuda.so", "");
  check_refused(train_under(moved, {"device=cuda"}), {"libshardwise_cuda.so does not load"});

  const std::string libraries = run_process({"ldd", launcher(0).front()}).output;
  for (const char* name : {"libcu", "libnccl"}) CHECK(occurrences(libraries, name) == 0);
}

TEST_CASE("auto takes GPUs only if every rank has one", "[.emulated]") {
  check_trained(train_under(launcher(2), {}), {"cuda (emulated GPU 0", "every rank has a GPU"});
  check_trained(train_under(Words{"EMULATED_GPUS=1"} + launcher(2), {}),
                {"device     cpu", "warning: there is an NVIDIA driver", "same single GPU"});
  check_refused(train_under(Words{"EMULATED_GPUS=2"} + launcher(3), {"device=cuda"}), {"2 visible GPUs for 3 ranks"});
  check_refused(train_under(Words{"EMULATED_SM=70"} + launcher(0), {"device=cuda"}), {"sm_70", "sm_75"});
  check_trained(
      train_under(Words{"CUDA_VISIBLE_DEVICES=3"} + launcher_with_odd_rank("export CUDA_VISIBLE_DEVICES=5"), {}),
      {"emulated GPU 5"});
}

TEST_CASE("a T4 refuses bf16 and takes fp16 for auto", "[.emulated]") {
  const Words t4 = Words{"EMULATED_SM=75"} + launcher(0);
  check_refused(train_under(t4, {"bf16.enabled=true"}), {"bf16.enabled", "no bf16", "fp16.enabled"});
  const Words both{"bf16.enabled=auto", "fp16.enabled=auto"};
  check_trained(train_under(t4, both), {"precision  fp16"});
  check_trained(train_under(launcher(0), both), {"precision  bf16"});
  check_trained(train_under(launcher_with_odd_rank("export EMULATED_SM=75"), both), {"precision  fp16"});
  check_trained(run_process(t4 + Words{"selftest"}), {"sm_75", "CUDA_DEVICE_MAX_CONNECTIONS is 32", "checks passed"});
}

TEST_CASE("a run that does not fit its GPU is refused", "[.emulated]") {
  const Words small = Words{"EMULATED_MIB=520"} + launcher(0);
  check_refused(train_under(small, {}), {"is free on its GPU", "device arena"});
  check_trained(train_under(small, {"memory_limit=500MiB"}), {"Trained 1 step"});
}

TEST_CASE("a host arena that cannot be pinned is refused, with settings that then train", "[.emulated]") {
  const Words limited = Words{"EMULATED_PINNED_MIB=6"} + launcher(0);
  Words settings{"model.from=null",
                 "model.vocab_size=101",
                 "model.n_layer=1",
                 "model.n_head=1",
                 "model.n_embd=16",
                 "model.n_positions=25000",
                 "zero_optimization.offload_optimizer.device=cpu"};
  const Exit exit = train_under(limited, settings);
  check_refused(exit, {"CUDA pins only about 5.", "WSL2", "Each of these fits"});
  std::istringstream advice(exit.output.substr(exit.output.find("--set", exit.output.find("Each of these fits"))));
  for (std::string flag, assignment; advice >> flag >> assignment && flag == "--set";) settings.push_back(assignment);
  check_trained(train_under(limited, settings), {"Trained 1 step"});
}

TEST_CASE("a GPU that computes wrongly trains nothing and fails selftest", "[.emulated]") {
  const Words defective = launcher_with_odd_rank("export EMULATED_DEFECT=products");
  const Exit training = train_under(defective, {});
  CHECK(training.status == 1);
  check_mentions(training.output, {"differs from the CPU's", "matmul, fp32", "shardwise selftest"});
  CHECK(occurrences(training.output, "loss") == 0);
  const Exit selftest =
      run_process(Words{"EMULATED_DEFECT=products", "EMULATED_SM=75", "CUDA_DEVICE_MAX_CONNECTIONS=4"} + launcher(0) +
                  Words{"selftest"});
  CHECK(selftest.status == 1);
  check_mentions(selftest.output, {"CUDA_DEVICE_MAX_CONNECTIONS is 4", "FAILED on rank 0", "checks failed"});
}

TEST_CASE("start-up finds a GPU that loses part of a long sum", "[.emulated]") {
  const Exit exit = train_under(Words{"EMULATED_DEFECT=split"} + launcher(0), {});
  CHECK(exit.status == 1);
  check_mentions(exit.output, {"differs from the CPU's"});
}

TEST_CASE("start-up finds a product that is wrong only at the model's shape, and can be overruled", "[.emulated]") {
  const Words defective{"EMULATED_DEFECT=shape"};
  const Words model{"model.from=null", "model.vocab_size=101", "model.n_layer=1", "model.n_head=1", "model.n_embd=16"};
  require_success(train_under(defective + launcher(0), model));
  const Words affected = model + Words{"model.n_inner=300"};
  const Exit refused = train_under(defective + launcher(0), affected);
  CHECK(refused.status == 1);
  check_mentions(refused.output, {"differs from the plain kernel's", "300 x 16 matrix", "SHARDWISE_KERNEL_CHECK=warn"});
  check_trained(train_under(defective + Words{"SHARDWISE_KERNEL_CHECK=warn"} + launcher(2), affected),
                {"warning: the GPU's result differs", "Trained 1 step"});
  check_refused(train_under(Words{"SHARDWISE_KERNEL_CHECK=off"} + launcher(0), {}), {"must be warn"});
}

TEST_CASE("a driver that is too old for the build's PTX is explained", "[.emulated]") {
  const Exit exit = train_under(Words{"EMULATED_DEFECT=driver"} + launcher(0), {"device=cuda"});
  CHECK(exit.status != 0);
  check_mentions(exit.output, {"CUDA error 222", "CMAKE_CUDA_ARCHITECTURES", "update the driver"});
}

TEST_CASE("ranks that NCCL never connects end with advice", "[.emulated]") {
  const Exit exit = train_under(Words{"EMULATED_DEFECT=network"} + launcher(2), {"stall_timeout=1"});
  CHECK(exit.status == 1);
  check_mentions(exit.output, {"has not connected the ranks in 1 s", "NCCL_SOCKET_IFNAME", "NCCL_DEBUG"});
}

TEST_CASE("start-up says when attention is of the slower kind", "[.emulated]") {
  const auto with_heads_of = [](const std::string& size, const Words& more) {
    return train_under(launcher(0), Words{"model.from=null", "model.vocab_size=101", "model.n_layer=1",
                                          "model.n_head=1", "model.n_embd=" + size} +
                                        more);
  };
  check_trained(with_heads_of("16", {}), {"attention  the slower kind", "needs bf16 or fp16"});
  check_trained(with_heads_of("12", {"bf16.enabled=true"}), {"attention  the slower kind", "multiple of 8"});
  const Exit fast = with_heads_of("16", {"bf16.enabled=true"});
  require_success(fast);
  CHECK(occurrences(fast.output, "slower") == 0);
}

TEST_CASE("cuDNN's attention is refused where it cannot run, and where it differs from ours", "[.emulated]") {
  const Words cudnn{"attention_kernel=cudnn", "fp16.enabled=true", "model.from=null", "model.vocab_size=101",
                    "model.n_layer=1",        "model.n_head=2",    "model.n_embd=32"};
  const Words hopper = Words{"EMULATED_SM=90"} + launcher(0);
  check_refused(train_under(hopper, cudnn + Words{"device=cpu"}), {"attention_kernel", "needs a GPU"});
  check_refused(train_under(hopper, cudnn + Words{"fp16.enabled=false"}), {"needs bf16 or fp16"});
  check_refused(train_under(hopper, cudnn + Words{"model.n_embd=24"}), {"multiple of 8, not 12"});
  check_refused(train_under(hopper, cudnn + Words{"model.attn_pdrop=0.1"}), {"has a dropout"});
  check_refused(train_under(launcher(2), cudnn), {"no deterministic backward pass on sm_80", "\"own\""});
  const Exit wrong = train_under(Words{"EMULATED_DEFECT=cudnn"} + hopper, cudnn);
  CHECK(wrong.status == 1);
  check_mentions(wrong.output, {"differs from our own kernel's", "cuDNN's attention with heads of 16"});

  // A checkpoint records the choice, and the same bits need the same choice.
  const Scratch scratch;
  const Words saved = cudnn + Words{"reproducible=true", "fp16.loss_scale=64", "output_dir=" + scratch.path().string()};
  check_trained(train_under(hopper, saved), {"attention  cuDNN's"});
  CHECK(read_json_object(scratch / "checkpoint-1/manifest.json")["notes"]["config"]["attention_kernel"] == "cudnn");
  check_refused(train_under(hopper, saved + Words{"max_steps=2", "attention_kernel=own"}),
                {R"(attention_kernel is "own", but was "cudnn")"});
}

TEST_CASE("tf32 rounds the factors of fp32 runs on sm_80, and is listed where it has no effect", "[.emulated]") {
  const auto first_norm = [](const ProgramRun& run) { return run.metrics().front().at("grad_norm").get<double>(); };
  const Words train{"train", "tied/config.json"};
  const double exact = first_norm(ProgramRun(0, train, {"max_steps=1", "scheduler=null"}));
  const ProgramRun rounded(0, train, {"max_steps=1", "scheduler=null", "tf32=true"});
  check_mentions(rounded.exit.output, {"TF32 for matrix multiplications"});
  CHECK(relative_error(first_norm(rounded), exact) > 1e-5);
  CHECK(relative_error(first_norm(rounded), exact) < 2e-2);

  for (const auto& [variable, assignment] :
       {std::pair{"EMULATED_SM=75", "device=cuda"}, {"EMULATED_SM=80", "bf16.enabled=true"}}) {
    const Exit exit = train_under(Words{variable} + launcher(0), {"tf32=true", assignment});
    check_trained(exit, {"no effect", "tf32"});
    CHECK(occurrences(exit.output, "TF32") == 0);
  }
}

TEST_CASE("a rank binds itself to its GPU's NUMA node if that has cores for its threads", "[.emulated]") {
  const Words on_two_nodes = Words{"HWLOC_COMPONENTS=xml", "HWLOC_XMLFILE=two_numa_nodes.xml"} + launcher(0);
  check_trained(train_under(on_two_nodes, {"threads=1"}), {"NUMA node 1; threads are bound there"});
  check_trained(train_under(on_two_nodes, {"threads=999"}), {"NUMA node 1; threads are not bound there"});
}

TEST_CASE("a stalled rank ends a run on GPUs", "[.emulated]") {
  const Scratch scratch;
  const std::string metrics = scratch / "metrics.jsonl";
  const std::string stop = fmt::format("(until [ -s '{}' ]; do sleep 0.1; done; kill -STOP $$) & :", metrics);
  const Exit exit = train_under(launcher_with_odd_rank(stop),
                                {"max_steps=60", "stall_timeout=3", "output_dir=" + scratch.path().string()});
  CHECK(exit.status == 1);
  check_mentions(exit.output, {"rank 1: a collective has not finished in 3 s (stall_timeout)"});
}

}  // namespace shardwise
