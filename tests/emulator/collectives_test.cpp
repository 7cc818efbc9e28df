#include <cuda_runtime_api.h>

#include "emulator/emulator.h"
#include "runtime/check/kernel_harness.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/gpu.h"
#include "runtime/mpi/mpi_communicator.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("mismatched collectives are caught", "[.two ranks]") {
  const std::unique_ptr<Communicator> ranks = join_ranks();
  REQUIRE(ranks->ranks() == 2);
  const int rank = ranks->rank();
  const auto fault_of = [&](const std::function<void(Communicator&, const Tensor&, const Tensor&)>& call) {
    try {
      const CudaModule& module = installed_cuda().load();
      const auto device = module.open(module.gpus().at(rank), make_cpu_device(1));
      const auto gpus = device->connect(*ranks, std::chrono::minutes(1));
      KernelHarness harness(*device, 0);
      const Tensor to = harness.empty(DType::fp32, 2, 8);
      const Tensor from = harness.random(DType::fp32, 2, 8);
      harness.run([&](Kernels& /*kernels*/) { call(*gpus, to, from); }, Stream::comm);
    } catch (const std::runtime_error& error) {
      check_mentions(error.what(), {"failed in NCCL"});
    }
    return emulator::take_fault();
  };
  const auto gather = [](int64_t count) {
    return
        [=](Communicator& gpus, const Tensor& to, const Tensor& from) { gpus.all_gather(to, from.reshaped(1, count)); };
  };
  CHECK(fault_of(gather(8)).empty());
  check_mentions(fault_of(gather(8 - rank)), {"mismatched collectives"});
  check_mentions(fault_of([&](Communicator& gpus, const Tensor& to, const Tensor& from) {
                   rank == 0 ? gpus.all_to_all(to, from) : gather(8)(gpus, to, from);
                 }),
                 {"mismatched collectives"});
  check_mentions(fault_of([&](Communicator& gpus, const Tensor& to, const Tensor& /*from*/) {
                   gpus.all_gather(to, to.row_range(1 - rank, 1));
                 }),
                 {"not in place"});

  // Two messages for one peer go in two groups. The emulator would refuse them in one.
  CHECK(fault_of([&](Communicator& gpus, const Tensor& to, const Tensor& from) {
          gpus.exchange({{{1 - rank, from.row_range(0, 1)}, {1 - rank, from.row_range(1, 1)}},
                         {{1 - rank, to.row_range(0, 1)}, {1 - rank, to.row_range(1, 1)}}});
        }).empty());

  // This route, from a rank to itself, is not among those that connect() warms up.
  const auto on_new_route = [&](bool counts_afterwards) {
    return fault_of([&](Communicator& gpus, const Tensor& to, const Tensor& from) {
      size_t bytes = 0;
      cudaMemGetInfo(&bytes, &bytes);
      gpus.exchange({{{rank, from}}, {{rank, to}}});
      if (counts_afterwards) cudaMemGetInfo(&bytes, &bytes);
    });
  };
  CHECK(on_new_route(true).empty());
  check_mentions(on_new_route(false), {"after the free memory was last counted"});
}

}  // namespace shardwise
