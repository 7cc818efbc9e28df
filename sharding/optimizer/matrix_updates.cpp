#include "sharding/optimizer/matrix_updates.h"

#include <algorithm>
#include <map>

#include "runtime/plan/step_arguments.h"
#include "sharding/optimizer/matrix_owners.h"

namespace shardwise {
namespace {

// The part of a matrix that one rank updates. At stage 0 every rank updates all of it.
struct MatrixPiece {
  int holder, owner;
  Region held;   // in the holder's directions
  Region whole;  // in the owner's matrices
  bool is_replicated;
};

class RoundWriter {
 public:
  RoundWriter(PlanBuilder& builder, const MatrixRound& round, size_t number)
      : builder_(builder),
        job_(builder.job),
        rule_(*job_.optimizer->matrix_rule()),
        round_(round),
        name_(fmt::format("matrices {}", number)),
        // A clipped gradient's elements lie below fp16's range.
        type_(job_.strategy.precision.type == DType::fp32 ? DType::fp32 : DType::bf16) {}

  void begin(UpdateWriter& writer, const std::vector<UpdateShare>& shares) {
    for (const int bucket : round_.buckets) {
      UpdateShare share = shares[bucket];
      share.weights = directions_[bucket] =
          builder_.plan.buffer(Space::device, Purpose::workspace, type_, share.master.count);
      share.master = {};
      writer.write_fused(job_.layout.buckets[bucket].name, share, share.gradient.space,
                         std::bind_front(&MatrixRule::begin, &rule_));
    }
    if (job_.ranks == 1) return;
    owned_ = builder_.plan.buffer(Space::device, Purpose::workspace, type_, round_.most_owned);
    exchange(/*returns=*/false);
  }

  // The scratch memory holds any of the round's matrices, so that every rank has the same plan of memory.
  void transform() {
    const DType precision = job_.strategy.precision.type;
    std::vector<std::pair<Region, int64_t>> own;  // each with its rows
    int64_t scratch_bytes = 0;
    Cost cost;
    for (const OwnedMatrix& matrix : round_.matrices) {
      Carver sizes;
      rule_.transform(nullptr, Tensor::dense(nullptr, type_, matrix.rows, matrix.columns), precision, sizes);
      scratch_bytes = std::max(scratch_bytes, sizes.used());
      if (matrix.owner != job_.rank) continue;
      own.emplace_back(owned_ ? owned_.slice(matrix.place, matrix.elements())
                              : directions_.at(matrix.bucket).slice(matrix.offset, matrix.elements()),
                       matrix.rows);
      cost.flops += matrix.flops;
      cost.bytes += 8 * sizes.used();
    }
    const Region scratch = builder_.plan.buffer(Space::device, Purpose::workspace, DType::byte, scratch_bytes);
    Op op{.name = "transform " + name_,
          .stream = Stream::compute,
          .reads = owned_ ? std::vector{owned_} : all_directions(),
          .cost = cost};
    op.writes = op.reads;
    op.writes.insert(op.writes.end(), {scratch, builder_.workspace});
    op.call = [=, &rule = rule_, workspace = builder_.workspace,
               choices = job_.strategy.kernel_choices()](const Launch& launch) {
      launch.kernels.use_workspace(launch[workspace]);
      launch.kernels.choose(choices);
      launch.arguments<StepArguments>().failure->attempt([&] {
        for (const auto& [region, rows] : own) {
          Carver memory(launch[scratch]);
          rule.transform(&launch.kernels, launch[region].reshaped(rows, region.count / rows), precision, memory);
        }
      });
    };
    builder_.plan.add(std::move(op));
    if (owned_) exchange(/*returns=*/true);
  }

  void finish(UpdateWriter& writer, const std::vector<UpdateShare>& shares) const {
    builder_.plan.keep(owned_);
    for (const int bucket : round_.buckets) {
      UpdateShare share = shares[bucket];
      const Space space = std::exchange(share.gradient, directions_.at(bucket)).space;
      share.states.clear();
      writer.write_fused(job_.layout.buckets[bucket].name, share, space, std::bind_front(&MatrixRule::finish, &rule_));
    }
  }

 private:
  std::vector<Region> all_directions() const {
    std::vector<Region> all;
    all.reserve(directions_.size());
    for (const auto& [bucket, region] : directions_) all.push_back(region);
    return all;
  }

  std::vector<MatrixPiece> pieces() const {
    std::vector<MatrixPiece> all;
    for (const OwnedMatrix& matrix : round_.matrices) {
      const bool is_replicated = job_.storage[matrix.bucket].replicated;
      const int64_t shard = job_.layout.buckets[matrix.bucket].shard;
      const int64_t end = matrix.offset + matrix.elements();
      const int64_t end_slot = is_replicated ? job_.ranks : divide_up(end, shard);
      for (int64_t slot = is_replicated ? 0 : matrix.offset / shard; slot < end_slot; ++slot) {
        const int64_t start = is_replicated ? 0 : slot * shard;
        const int64_t first = std::max(start, matrix.offset);
        const int64_t count = (is_replicated ? end : std::min(end, start + shard)) - first;
        all.push_back({job_.teams.all.owners[slot], matrix.owner,
                       directions_.at(matrix.bucket).slice(first - start, count),
                       owned_.slice(matrix.place + first - matrix.offset, count), is_replicated});
      }
    }
    return all;
  }

  // This rank's part of one exchange.
  struct Transfers {
    std::vector<std::pair<int, Region>> sends{};
    std::vector<std::pair<int, Region>> receives{};
    std::vector<std::pair<Region, Region>> copies{};
    Volume volume{};
  };

  void add_transfer(Transfers& all, int sender, const Region& from, int receiver, const Region& to) const {
    if (sender == receiver) {
      if (sender == job_.rank) all.copies.emplace_back(to, from);
      return;
    }
    Volume& volume = all.volume;
    const int64_t leaving = job_.hosts.of(sender) != job_.hosts.of(receiver) ? from.bytes() : 0;
    if (job_.hosts.of(sender) == job_.hosts.of(job_.rank)) volume.leaving_host += leaving;
    if (receiver == job_.rank) all.receives.emplace_back(sender, to);
    if (sender != job_.rank) return;
    all.sends.emplace_back(receiver, from);
    volume = {volume.sent + from.bytes(), volume.leaving + leaving, volume.leaving_host, volume.messages + 1};
  }

  void exchange(bool returns) {
    Transfers all;
    for (const MatrixPiece& piece : pieces()) {
      if (returns) {
        add_transfer(all, piece.owner, piece.whole, piece.holder, piece.held);
      } else if (!piece.is_replicated || piece.holder == piece.owner) {
        add_transfer(all, piece.holder, piece.held, piece.owner, piece.whole);
      }
    }
    builder_.plan.add({.name = (returns ? "return " : "send ") + name_,
                       .stream = Stream::comm,
                       .reads = returns ? std::vector{owned_} : all_directions(),
                       .writes = returns ? all_directions() : std::vector{owned_},
                       .cost = {.network = all.volume},
                       .call = [=](const Launch& launch) {
                         for (const auto& [to, from] : all.copies) launch.kernels.copy(launch[to], launch[from]);
                         Round messages;
                         for (const auto& [peer, region] : all.sends) messages.sends.emplace_back(peer, launch[region]);
                         for (const auto& [peer, region] : all.receives)
                           messages.receives.emplace_back(peer, launch[region]);
                         launch.communicator.exchange(messages);
                         if (!all.sends.empty()) launch.communicator.count_collective();
                       }});
  }

  PlanBuilder& builder_;
  const Job& job_;
  const MatrixRule& rule_;
  const MatrixRound& round_;
  std::string name_;
  DType type_;
  std::map<int, Region> directions_;  // by bucket: this rank's share
  Region owned_;                      // absent on one rank, which transforms its directions where they lie
};

}  // namespace

// While a round is transformed, the next one's shards arrive and the one before goes back.
void write_matrix_updates(PlanBuilder& builder, UpdateWriter& writer, const std::vector<UpdateShare>& shares) {
  const std::vector<MatrixRound> rounds = assign_matrices(builder.job);
  std::vector<RoundWriter> writers;
  writers.reserve(rounds.size());
  for (size_t turn = 0; turn < rounds.size() + 2; ++turn) {
    if (turn < rounds.size()) writers.emplace_back(builder, rounds[turn], turn).begin(writer, shares);
    if (turn >= 1 && turn <= rounds.size()) writers[turn - 1].transform();
    if (turn >= 2) writers[turn - 2].finish(writer, shares);
  }
}

}  // namespace shardwise
