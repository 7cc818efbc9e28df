#include <numeric>
#include <set>

#include "data/files/glob.h"
#include "data/open.h"
#include "data/order.h"
#include "data/reading.h"
#include "runtime/cpu/host_limits.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

std::string llmc_header(uint32_t magic, uint32_t version, uint32_t tokens) {
  std::vector<uint32_t> header{magic, version, tokens};
  header.resize(256);
  return bytes_of(header);
}

std::string uint16s(const std::vector<uint16_t>& ids) { return bytes_of(ids); }

}  // namespace

TEST_CASE("shards and bare files join into one stream") {
  const Scratch scratch;
  scratch.write("b.bin", llmc_header(20240520, 1, 3) + uint16s({13, 14, 15}));
  scratch.write("a.bin", uint16s({10, 11, 12}));
  scratch.write("ab.bin", "");
  const auto set =
      open_dataset(find_files({scratch / "*.bin"}), {.vocabulary = 16, .sequence_length = 2, .end_token = 1});
  CHECK(all_of(*set) == std::vector<Sample>{{{10, 11}, {11, 12}}, {{12, 13}, {13, 14}}});
}

TEST_CASE("text is its bytes with the end token after each file") {
  const Scratch scratch;
  const std::vector<Path> files{scratch.write("one [1].txt",
                                              "\xef\xbb\xbf"
                                              "a\xc3\xa9"),
                                scratch.write("two", "bc")};
  CHECK(find_files({files[0]}) == std::vector{files[0]});
  CHECK(all_of(*open_dataset(files, {257, 3, 256})) ==
        std::vector<Sample>{{{'a', 0xc3, 0xa9}, {0xc3, 0xa9, 256}}, {{256, 'b', 'c'}, {'b', 'c', 256}}});
  CHECK(all_of(*open_dataset(files, {256, 4})) ==
        std::vector<Sample>{{{'a', 0xc3, 0xa9, 'b'}, {0xc3, 0xa9, 'b', 'c'}}});
}

TEST_CASE("ids come back whole") {
  const Scratch scratch;
  const Path wide =
      scratch.write("wide.bin", llmc_header(20240801, 7, 3) + bytes_of(std::vector{65535, 65536, 128255}));
  CHECK(sample_of(*open_dataset({wide}, {128256, 2}), 0) == Sample{{65535, 65536}, {65536, 128255}});
  const Path narrow = scratch.write("narrow.bin", uint16s({65535, 32768}));
  CHECK(sample_of(*open_dataset({narrow}, {65536, 1}), 0) == Sample{{65535}, {32768}});
}

TEST_CASE("a file that would be misread is refused by name") {
  const Scratch scratch;
  const auto check = [&](const char* name, const std::string& content, const std::string& cause) {
    const std::string refusal = refusal_of([&] {
      const auto set = open_dataset({scratch.write(name, content)}, {.vocabulary = 100, .sequence_length = 4});
      for (int rank = 0; rank < 3; ++rank) set->check(*set, rank, 3);
    });
    check_mentions(refusal, {name, cause});
  };
  std::vector<uint32_t> ids(40);
  std::iota(ids.begin(), ids.end(), 0);
  check("outside.bin", uint16s({1, 2, 3, 4, 5, 6, 100}), "token 6 has id 100");
  check("uint32.bin", bytes_of(ids), "32- or 64-bit");
  check("int64.bin", bytes_of(std::vector<int64_t>(ids.begin(), ids.end())), "32- or 64-bit");
  check("mislabelled.bin", llmc_header(20240520, 1, 40) + bytes_of(ids), "another width");
  check("cut.bin", llmc_header(20240520, 1, 9) + uint16s({1, 2, 3, 4, 5}), "cut short");
  check("header.bin", llmc_header(20240520, 1, 9).substr(0, 100), "header");
  check("version.bin", llmc_header(20240520, 2, 0), "version 2");
  check("odd.bin", "12345678901", "odd number");
  check("prose.bin", std::string(300, 'a'), "holds text");
  check("short.bin", uint16s({1, 2, 3, 4}), "one sample takes 5");
  check("empty.txt", "", "0 tokens");
  check("letters.txt", "abcde", "needs 256");
  check("packed.xz",
        std::string("\xfd"
                    "7zXZ\0\0",
                    7),
        "zero bytes");
  check("utf16.txt", std::string("a\0b\0c\0", 6), "UTF-16");
  check_mentions(refusal_of([&] { find_files({scratch / "*.none"}); }), {"no file matches", "*.none"});
  check_mentions(refusal_of([&] { find_files({scratch.path()}); }), {"is a folder"});
  check_mentions(
      refusal_of([&] { open_dataset({scratch / "odd.bin", scratch.write("a.jsonl", R"({"input_ids": [1]})")}, {}); }),
      {"cannot be one set"});
}

TEST_CASE("the last window of a 5 GiB file is read in little memory") {
  const Scratch scratch;
  constexpr int64_t tokens = (int64_t{5} << 29) + 1;
  const std::string marks = uint16s({91, 92, 93, 94, 95});
  File::create(scratch / "sparse.bin").write_at(2 * (tokens - 5), std::as_bytes(std::span(marks)));
  const auto set = open_dataset({scratch / "sparse.bin"}, {100, 4});
  CHECK(set->count() == int64_t{5} << 27);
  CHECK(sample_of(*set, set->count() - 1) == Sample{{91, 92, 93, 94}, {92, 93, 94, 95}});

  const int64_t before = peak_resident_bytes();
  set->check(*set, 17, 32);  // 160 MiB from end to end
  for (int64_t index = 0; index < 2000; ++index) sample_of(*set, index << 13);
  CHECK(peak_resident_bytes() - before < 32 << 20);
}

TEST_CASE("each epoch is a new permutation that follows the seed") {
  const Scratch scratch;
  const int64_t count = GENERATE(1, 2, 7, 64, 1000);
  const auto set = open_dataset({scratch.write("a.txt", std::string(count + 1, 'a'))}, {256, 1});
  const auto epoch = [&](std::optional<uint64_t> seed, int64_t number) {
    std::vector<int64_t> samples(count);
    for (int64_t i = 0; i < count; ++i) samples[i] = SampleOrder(*set, 3 * count, seed).sample_at(number * count + i);
    return samples;
  };
  std::vector<int64_t> in_order(count);
  std::iota(in_order.begin(), in_order.end(), 0);
  CHECK(epoch(std::nullopt, 2) == in_order);
  const std::set orders{in_order, epoch(1, 0), epoch(1, 1), epoch(2, 0)};
  for (const auto& order : orders) CHECK(std::ranges::is_permutation(order, in_order));
  if (count >= 7) CHECK(orders.size() == 4);
  if (count < 1000) return;
  double distance = 0;  // between neighbours in a random order, a third of the count
  const std::vector<int64_t> shuffled = epoch(1, 0);
  for (int64_t i = 1; i < count; ++i) distance += static_cast<double>(std::abs(shuffled[i] - shuffled[i - 1])) / 999;
  CHECK(std::abs(distance - 333) < 30);
}

}  // namespace shardwise
