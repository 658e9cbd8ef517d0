#include <random>

#include "base/decoder.h"
#include "base/json.h"
#include "base/json_file.h"
#include "launcher/jobfile/job_file.h"
#include "support/support.h"

namespace sgang::test {
namespace {

spec::JobSpec typed_job(const std::string& text, const std::string& name = "job.yaml",
                        const std::vector<std::string>& overrides = {}) {
  return spec::parse_job(text, name, "/jobs", {overrides, "/checkpoints"}).job;
}

Json drawn_json(std::mt19937& random, int depth) {
  const auto kind = random() % (depth < 4 ? 8 : 6);
  if (kind < 6) {
    const std::array<Json, 6> values{Json(),        Json(true), Json(-12),
                                     Json(1.5e-30), Json(""),   Json("a\"#,]\\ //é")};
    return values.at(kind);
  }
  Json json = kind == 6 ? Json::array() : Json::object();
  for (size_t i = random() % 5; i > 0; --i) {
    (kind == 6 ? json.emplace_back() : json[fmt::format("k:{}", i)]) =
        drawn_json(random, depth + 1);
  }
  return json;
}

void check_places(const JsonNode& node, const Json& json, const std::vector<std::string>& lines) {
  const auto text_at = [&](JsonNode::Place place) {
    return lines.at(place.line - 1).substr(place.column - 1);
  };
  const std::string written = dump_json(json);
  REQUIRE(text_at(node.place).starts_with(json.is_primitive() ? written : written.substr(0, 1)));
  if (json.is_primitive()) {
    REQUIRE(node.text == (json.is_string() ? json.get<std::string>() : written));
    return;
  }
  REQUIRE(node.children.size() == json.size());
  for (size_t i = 0; const auto& member : json.items()) {
    const JsonNode& child = node.children[i++];
    if (json.is_object()) REQUIRE(text_at(child.key_place).starts_with(dump_json(member.key())));
    check_places(child, member.value(), lines);
  }
}

}  // namespace

TEST_CASE("every key and value of a JSON file has its place") {
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 600; ++i) {
    const Json json = drawn_json(random, 0);
    const std::string text = dump_json(json, i % 3 - 1);
    CAPTURE(text);
    check_places(read_json(text, "a.json"), json, split(text, '\n'));
  }
}

TEST_CASE("mangled JSON is read or refused at a place") {
  Random random(6);
  for (int i = 0; i < 2000; ++i) {
    const std::string text =
        random.mutate("{\"a\": [1, 2.5e3, null,], /* b */\n\"c\": {\"d\": \"e\\n\"}} # f");
    CAPTURE(text);
    try {
      const JsonNode root = read_json(text, "a.json");
      REQUIRE(root.place.line >= 1);
    } catch (const InputError& error) {
      REQUIRE_THAT(error.what(), Catch::Matches("a\\.json:\\d+:\\d+: [^]*"));
    }
  }
}

TEST_CASE("a file whose name says JSON is read as JSON") {
  CHECK(typed_job(R"({"name": "a", /* b */ "command": "x",})", "job.JSON").name == "a");
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{\"a\": 1,\n \"b\": 1,024}", "2:9: not valid JSON: a number has a decimal point"},
           {R"({"a": [1,024]})", "1:11: not valid JSON: a number has a decimal point"},
           {R"(job = {"name": "a"})", "1:1: not valid JSON: the file must start with {"},
           {R"({"name": hunter2})", "1:10: not valid JSON: a key or a text must be in double"},
           {R"({"name": "a" "command": "x"})", "1:14: not valid JSON: unexpected string"},
           {"{\"name\": \"a\",\n \"comand\": \"x\"}", "2:2: unknown key \"comand\""},
           {std::string(40, '['), "1:34: nested deeper than the limit"},
       }) {
    CHECK_THROWS_WITH(typed_job(text, "job.json"),
                      Contains("job.json:" + cause) && !Contains("hunter"));
  }
}

TEST_CASE("a mark for thousands never makes a number smaller") {
  const std::string start = "name: a\ntrain:\n  data: d\n";
  for (const char* line : {"  steps: 10.000",
                           "  steps: 10,000",
                           "  batch: '1.000'",
                           "  hidden: [1,024]",
                           "  hidden: [1,536]",
                           "  hidden: [16,384]",
                           "  hidden: [64, 10,500]",
                           "  hidden: 2.000",
                           "  optimizer: {lr: 0,001}",
                           "  loss_scale: 65.536",
                           "checkpoint: {every: 1.000}",
                           "checkpoint: {every: 3.600s}",
                           "roles: {w: {replicas: 1.000}}",
                           "roles: {w: {memory: 4.096M}}",
                           "roles: {w: {memory: 1.500G}}",
                           "slurm: {mem: 16.000}",
                           "slurm: {time: 1.440}",
                           "slurm: {array: '0-1,000'}",
                           "slurm: {array: '0-9,999'}",
                           "slurm: {array: '1-2,500%4'}",
                           "env: {WIDTH: 1,024}"}) {
    CAPTURE(line);
    CHECK_THROWS_WITH(
        typed_job(start + line),
        Contains("job.yaml:4:") && (Contains("thousands") || Contains("one width or two") ||
                                    Contains("the comma in") || Contains("indexes")));
  }
  for (const char* assignment : {"train.steps=10.000", "train.hidden=[1,536]"}) {
    CHECK_THROWS_WITH(typed_job(start, "job.yaml", {assignment}), Contains("--set train."));
  }
  const spec::JobSpec job = typed_job(
      start + "  hidden: [64,128]\n  steps: 1.000e3\n  clip: 1.000\nroles: {w: {memory: 1.125G}}");
  CHECK(job.train->hidden == std::vector<uint64_t>{64, 128});
  CHECK(std::tuple(job.train->steps, job.train->clip) == std::tuple(1000U, 1.0));
  CHECK(spec::parse_memory("16.500G") == spec::Mebibytes{16'896});
  CHECK(job.roles[0].memory == spec::Mebibytes{1152});
}

TEST_CASE("text decodes the same wherever its bytes are cut") {
  using namespace std::string_literals;
  for (const std::string& saved :
       {"\xEF\xBB\xBFé\n\U0001F600"s, "\xFF\xFE\xE9\0\n\0\x3D\xD8\0\xDE"s,
        "\xFE\xFF\0\xE9\0\n\xD8\x3D\xDE\0"s}) {
    for (size_t cut = 3; cut <= saved.size(); ++cut) {
      Decoder decoder("a");
      std::string bytes = saved.substr(0, cut);
      std::string text;
      decoder.decode(bytes, false, text);
      decoder.decode(bytes += saved.substr(cut), true, text);
      CHECK(text == "é\n\U0001F600");
    }
  }
  CHECK_THROWS_WITH(decode_text("a\n# caf\xE9\n", "a"), Contains("a:2:6: this is not UTF-8"));
  CHECK_THROWS_WITH(decode_text("a\0b\0"s, "a"), Contains("a:1:2: text cannot hold a NUL"));
}

TEST_CASE("a list of expected names stays short") {
  const std::vector<std::string> names(10'000, "a-name");
  CHECK(suggest("zebra", names).size() < 2100);
  CHECK_THAT(suggest("zebra", names), Contains("more"));
}

}  // namespace sgang::test
