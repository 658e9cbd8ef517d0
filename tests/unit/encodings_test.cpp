#include <bit>
#include <cstring>

#include "base/clock.h"
#include "base/decoder.h"
#include "engine/metrics/events.h"
#include "launcher/yaml/node.h"
#include "support/support.h"

namespace sgang::test {
namespace {

std::string drawn_yaml_text(Random& random) {
  constexpr std::array pieces{"a",  "null", "Null", "~",  "...",    "-",         "1,024",  ": ",
                              " #", "\n",   "\r",   "\t", " ",      "\"",        "'",      "\\",
                              "*",  "&",    "!",    "{",  "\u0085", "\u00A0",    "\uFEFF", "\x01",
                              "é",  "\x7F", "%",    "?",  "\u2028", "\U0001F600"};
  std::string text(random.below(50) == 0 ? 1100 : 0, 'k');
  for (size_t i = random.below(4); i > 0; --i) text += random.pick(pieces);
  return text;
}

yaml::Node drawn_yaml_tree(Random& random, int depth) {
  using Kind = yaml::Node::Kind;
  yaml::Node node{.kind =
                      depth == 0 ? Kind::map : static_cast<Kind>(random.below(depth < 4 ? 4 : 2))};
  if (node.kind == Kind::scalar) node.text = drawn_yaml_text(random);
  if (node.kind != Kind::list && node.kind != Kind::map) return node;
  for (size_t i = random.below(4); i > 0; --i) {
    yaml::Node child = drawn_yaml_tree(random, depth + 1);
    if (node.kind == Kind::map) {
      child.key = drawn_yaml_text(random);
      if (std::ranges::count(node.children, child.key, &yaml::Node::key) > 0) continue;
    }
    node.children.push_back(std::move(child));
  }
  return node;
}

bool same_yaml_tree(const yaml::Node& a, const yaml::Node& b) {
  return a.kind == b.kind && a.key == b.key && a.text == b.text &&
         std::ranges::equal(a.children, b.children, same_yaml_tree);
}

// Takes `size` bytes off a TFRecord file, and checks the masked CRC-32C that follows them.
std::string take_checked(std::string_view& file, size_t size) {
  REQUIRE(file.size() >= size + 4);
  std::string bytes(file.substr(0, size));
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0x82f63b78 & -(crc & 1));
  }
  uint32_t stored = 0;
  std::memcpy(&stored, &file[size], 4);
  CHECK(stored == std::rotr(~crc, 15) + 0xa282ead8);
  file.remove_prefix(size + 4);
  return bytes;
}

}  // namespace

TEST_CASE("encodings: YAML that is written reads back as the same tree") {
  Random random(3);
  for (int i = 0; i < 1000; ++i) {
    const yaml::Node tree = drawn_yaml_tree(random, 0);
    const std::string text = yaml::write(tree);
    CAPTURE(text);
    REQUIRE(same_yaml_tree(yaml::parse(text, "a.yaml"), tree));
  }
}

TEST_CASE("encodings: an event file holds TensorBoard's messages") {
  const TemporaryDirectory directory;
  {
    engine::EventFile events(directory.path());
    events.start_at(300);
    events.add(301, {{"loss", 0.5}, {"lr", -2}});
  }
  const std::string whole = read_file(directory / list_directory(directory.path()).at(0));
  std::string_view file = whole;
  // As TensorBoard's event_pb2 writes them, without the wall time. It would leave out a step of 0.
  for (const char* wanted : {"10001a0d627261696e2e4576656e743a32", "10ac023a020801",
                             "10ad022a180a0b0a046c6f7373150000003f0a090a026c7215000000c0"}) {
    const auto size = static_cast<uint8_t>(take_checked(file, 8)[0]);
    CHECK(to_hex(take_checked(file, size).substr(9)) == wanted);
  }
  CHECK(file.empty());
}

TEST_CASE("encodings: times are read as `date` reads them") {
  for (const auto& [text, ms] :
       std::map<std::string, int64_t>{{"2024-02-29", 1'709'164'800'000},
                                      {"2024-02-29 13", 1'709'211'600'000},
                                      {"2024-02-29t13:05z", 1'709'211'900'000},
                                      {"2024-02-29T13:05:09,5+02", 1'709'204'709'500},
                                      {"2024-02-29 13:05:09.123456789-05:30", 1'709'231'709'123}}) {
    CHECK(parse_utc(text) == ms);
  }
  for (const char* text :
       {"", "24-02-28", "2023-02-29", "2024-01-45", "2024-01-3114", "2024-01-31T", "2024-01-31 24",
        "2024-01-31 14:75", "2024-01-31 14:30+25:00", "2024-01-31 14:30.5", "2024-01-31 2:30 pm"}) {
    CAPTURE(text);
    CHECK(!parse_utc(text));
  }
}

TEST_CASE("encodings: only whole, shortest forms of Unicode's characters are UTF-8") {
  CHECK(is_utf8("a\u00E9\uFFFF\U0010FFFF"));
  for (const char* bytes :
       {"\x80", "\xC3", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF8\x88\x80\x80\x80"}) {
    CHECK(!is_utf8(bytes));
    CHECK_THROWS_WITH(decode_text(std::string("a\nb") + bytes, "a"),
                      Contains("a:2:2: this is not UTF-8"));
  }
}

TEST_CASE("encodings: hexadecimal text is whole bytes") {
  CHECK(from_hex("00fF") == std::string("\0\xFF", 2));
  CHECK(from_hex("").value().empty());
  for (const char* text : {"0", "000", "0g", "00 ", "-1"}) CHECK(!from_hex(text));
}

}  // namespace sgang::test
