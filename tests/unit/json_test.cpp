#include "base/json.h"

#include "support/support.h"

namespace sgang::test {

TEST_CASE("JSON is read as the library's own builder reads it") {
  const std::string text =
      R"({"b": [1, -2, 3.5e1, [], {}, [null, true]], "a": {"x": "\u00e9\n", "x": {"y": [0]}},)"
      R"( "b2": 18446744073709551615, "a": [{"k": 1, "j": 2, "k": false}]})";
  Random random(3);
  int valid = 0;
  for (int i = 0; i < 2000; ++i) {
    const std::string mangled = i == 0 ? text : random.mutate(text);
    CAPTURE(mangled);
    const Json expected = Json::parse(mangled, nullptr, false);
    if (expected.is_discarded()) {
      REQUIRE_THROWS_AS(parse_json(mangled), Error);
    } else {
      REQUIRE(dump_json(parse_json(mangled)) == dump_json(expected));
      ++valid;
    }
  }
  CHECK(valid > 50);
}

}  // namespace sgang::test
