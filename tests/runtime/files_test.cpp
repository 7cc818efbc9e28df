#include <random>

#include "runtime/io/hash.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

TEST_CASE("a file whose content is known may be touched, but not changed") {
  const Scratch scratch;
  const Path path = scratch.write("weights", "abcdef");
  const SteadyFile known(path);
  const SteadyFile unknown(path);
  known.expect_content(0, INT64_MAX, hash_of(known));
  last_write_time(path, last_write_time(path) + std::chrono::hours(1));
  CHECK(known.read(0, 6) == "abcdef");
  check_mentions(refusal_of([&] { unknown.read(0, 1); }), {"was changed"});
  File::create(path, /*keep=*/true).write_at(5, std::as_bytes(std::span("x", 1)));
  check_mentions(refusal_of([&] { known.read(0, 1); }), {"was changed"});
}

TEST_CASE("JSON errors say where") {
  const auto refusal = [](const std::string& text) { return refusal_of([&] { parse_json(text, "a.json"); }); };
  check_mentions(refusal(R"({"a": {"b": 1, "b": 2}})"), {"a.json", "a.b is given twice"});
  check_mentions(refusal("{\n\"zero\": {\"stage\": ${x}}}"), {"a.json", "zero.stage", "line 2"});
  check_mentions(refusal(std::string(100'000, '[')), {"nested"});
  check_mentions(refusal(std::string("{}\0{", 4)), {"zero bytes"});
  check_mentions(refusal("[1e999]"), {"not valid JSON"});
  CHECK(parse_json(R"({"a": {"k": 1}, /* two */ "b": {"k": 5e8}})", "")["b"]["k"] == 500'000'000);
}

TEST_CASE("16-bit types round to nearest even") {
  const auto rounded = [](float value, DType type) {
    std::array<std::byte, 2> bytes{};
    narrow(bytes.data(), type, std::span(&value, 1));
    widen(std::span(&value, 1), bytes.data(), type);
    return value;
  };
  CHECK(rounded(1 + 0x1p-8F, DType::bf16) == 1);
  CHECK(rounded(1 + 0x3p-8F, DType::bf16) == 1 + 0x1p-6F);
  CHECK(rounded(1 + 0x1.01p-8F, DType::bf16) == 1 + 0x1p-7F);
  CHECK(rounded(1 + 0x3p-11F, DType::fp16) == 1 + 0x1p-9F);
  CHECK(std::isinf(rounded(70000, DType::fp16)));
  CHECK(std::isnan(rounded(std::bit_cast<float>(0x7fffffffU), DType::bf16)));
}

TEST_CASE("safetensors are written as the library writes them") {
  const Scratch scratch;
  const Path original = fixtures() / "relu/model";
  save_tensors(scratch / "model.safetensors", load_tensors(original));
  const auto split = [](const Path& folder) {
    const std::string file = text_of(folder / "model.safetensors");
    const size_t length = *reinterpret_cast<const uint64_t*>(file.data());
    return std::pair(json_text(parse_own_json(file.substr(8, length))), file.substr(8 + length));
  };
  CHECK((split(scratch.path()) == split(original)));
}

TEST_CASE("a damaged safetensors file is refused or read within its bounds") {
  const Scratch scratch;
  save_tensors(scratch / "good", {{"a", {{2, 3}, {1, 2, 3, 4, 5, 6}}}, {"b", {{1}, {7}}}});
  const std::string good = text_of(scratch / "good");
  for (size_t length = 0; length < good.size(); ++length) {
    check_mentions(refusal_of([&] { open_safetensors(scratch.write("cut", good.substr(0, length))); }), {"cut"});
  }
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string changed = good;
    changed[random() % changed.size()] = "0179-[]{}\",:x"[random() % 13];
    try {
      for (const auto& [name, tensor] : open_safetensors(scratch.write("changed", changed))) {
        const int64_t bytes = Parameter{.shape = tensor.shape}.elements() * 4;
        REQUIRE(tensor.offset + (tensor.type ? bytes : 0) <= std::ssize(changed));
      }
    } catch (const InputError&) {
      ++refused;
    }
  }
  CHECK(refused > 500);
}

}  // namespace shardwise
