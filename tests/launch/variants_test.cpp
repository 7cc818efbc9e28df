// How `bench` reads the lists in --set.
#include "launch/commands/bench/variants.h"

#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

using Texts = std::vector<std::string>;

TEST_CASE("commas separate the values of a key, except within JSON") {
  const auto values = [](const std::string& text) {
    Texts found;
    for (const Variant& variant : expand_assignments({"key=" + text}).all)
      found.push_back(variant.assignments.front().substr(4));
    return found;
  };
  CHECK(values("1,all") == Texts{"1", "all"});
  CHECK(values("own, cudnn") == Texts{"own", "cudnn"});
  CHECK(values("[],[20, 21],[[1,2],3]") == Texts{"[]", "[20, 21]", "[[1,2],3]"});
  CHECK(values(R"({"a":1,"b":"]"},null)") == Texts{R"({"a":1,"b":"]"})", "null"});
  for (const char* single : {"[0.9,0.95]", R"("a,b")", "[1,2", ""}) CHECK(values(single) == Texts{single});
}

TEST_CASE("several lists give every combination, and the first changes slowest") {
  const Variants variants = expand_assignments({"a=1,2", "fixed=x", "b=3,4,5"});
  CHECK(variants.keys == Texts{"a", "b"});
  REQUIRE(variants.all.size() == 6);
  CHECK(variants.all[1].values == Texts{"1", "4"});
  CHECK(variants.all[5].assignments == Texts{"a=2", "fixed=x", "b=5"});
}

TEST_CASE("a list with a gap, one that is overridden, and too many combinations are refused") {
  const auto refusal = [](const Texts& assignments) { return refusal_of([&] { expand_assignments(assignments); }); };
  check_mentions(refusal({"a=1,,2"}), {"empty"});
  check_mentions(refusal({"a=1,"}), {"empty"});
  check_mentions(refusal({"a=1,2", "a=3"}), {"a second time"});
  const std::string ten = "=0,1,2,3,4,5,6,7,8,9";
  CHECK(expand_assignments({"a" + ten, "b" + ten, "c" + ten}).all.size() == most_variants);
  check_mentions(refusal({"a" + ten, "b" + ten, "c" + ten, "d=0,1"}), {"more than 1000"});
}

}  // namespace shardwise
