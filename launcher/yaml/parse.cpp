// Builds the tree from yaml-cpp's events, because its own tree forgets duplicate keys, does not
// merge, and has no limits.

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/parser.h>

#include <map>
#include <sstream>

#include "base/json_file.h"
#include "base/text.h"
#include "launcher/yaml/json.h"
#include "launcher/yaml/source_text.h"

namespace sgang::yaml {
namespace {

using Kind = Node::Kind;

class Builder final : public YAML::EventHandler {
 public:
  Builder(std::string_view text, Location file) : text_(text), file_(std::move(file)) {}

  std::vector<Node> take() { return std::move(documents_); }
  Location locate(const YAML::Mark& mark) const {
    return {file_.source, std::max(mark.line, 0) + 1, std::max(mark.column, 0) + 1};
  }
  // Where the innermost unfinished list or map began.
  const Location* open_location() const {
    return open_.empty() ? nullptr : &open_.back().node.location;
  }

  // The key whose value is being read.
  const Node* open_key() const {
    return open_.empty() || !open_.back().key ? nullptr : &*open_.back().key;
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp finds empty documents without end in front of a token that it cannot place.
    if (mark.pos == std::exchange(document_start_, mark.pos)) {
      locate(mark).refuse("unexpected {}", quote(text_.substr(static_cast<size_t>(mark.pos), 1)));
    }
    anchors_.clear();
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add(begin(Kind::null, mark, "?"), anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    Node node = begin(Kind::scalar, mark, tag);
    refuse_open_quote(text_, static_cast<size_t>(mark.pos), node.location);
    if (!open_.empty()) {
      const bool is_key = open_.back().node.kind == Kind::map;
      refuse_cut_number(text_, static_cast<size_t>(mark.pos), is_key, node.location);
    }
    if (!is_utf8(value)) node.location.refuse("this is not UTF-8; save the file as UTF-8");
    if (value.find('\0') != std::string::npos) node.location.refuse("text cannot hold a NUL");
    node.text = value;
    charge(0, value.size(), node.location);
    add(std::move(node), anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto it = anchors_.find(anchor);
    if (it == anchors_.end()) locate(mark).refuse("this alias is inside the value that it names");
    add(copy(it->second, open_.size(), locate(mark)), YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({begin(Kind::list, mark, tag), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({begin(Kind::map, mark, tag), anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Node node;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::optional<Node> key;
    std::map<std::string, size_t> places;  // of the keys among the children
    std::optional<Location> merge_key;
    std::vector<Node> merged;
  };

  void charge(size_t values, size_t text, const Location& where) {
    values_ += values;
    text_bytes_ += text;
    if (values_ > most_values) {
      where.refuse("more than the limit of {} values, with aliases expanded", most_values);
    }
    if (text_bytes_ > most_text) {
      where.refuse("more than the limit of {} KiB of text, with aliases expanded", most_text >> 10);
    }
  }

  static void check_depth(size_t depth, const Location& where) {
    if (depth > deepest_nesting)
      where.refuse("nested deeper than the limit of {}", deepest_nesting);
  }

  Node begin(Kind kind, const YAML::Mark& mark, const std::string& tag) {
    Node node{.kind = kind, .location = locate(mark)};
    if (tag.size() > 1 && (!tag.starts_with("tag:yaml.org,2002:") || tag.ends_with("binary") ||
                           tag.find('/') != std::string::npos)) {
      node.location.refuse("the tag {} is not supported; put text that starts with ! in quotes",
                           quote(tag));
    }
    check_depth(open_.size(), node.location);
    charge(1, 0, node.location);
    return node;
  }

  Node copy(const Node& node, size_t depth, const Location& alias) {
    check_depth(depth, alias);
    charge(1, node.text.size() + node.key.size(), alias);
    Node result{node.kind, node.location, node.text, {}, node.key, node.key_location};
    for (const Node& child : node.children)
      result.children.push_back(copy(child, depth + 1, alias));
    return result;
  }

  // A map's own entries win over merged ones, and earlier merges over later.
  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    for (Node& source : done.merged) {
      if (source.kind != Kind::map) source.location.refuse("\"<<\" merges only maps");
      for (Node& entry : source.children) {
        if (done.places.emplace(entry.key, 0).second) {
          done.node.children.push_back(std::move(entry));
        }
      }
    }
    add(std::move(done.node), done.anchor);
  }

  void add(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (!open_.empty()) return add_to(open_.back(), std::move(node));
    if (node.kind != Kind::null) documents_.push_back(std::move(node));
  }

  static void add_to(Open& parent, Node node) {
    if (parent.node.kind == Kind::list) return parent.node.children.push_back(std::move(node));
    if (!parent.key) {
      if (node.kind == Kind::map && node.children.size() == 1 &&
          node.children[0].key.starts_with('.')) {
        node.location.refuse("this is a template; fill it in first, as `helm template` does");
      }
      if (node.kind != Kind::scalar) {
        node.location.refuse("a key must be text; put a value that holds {{ or [ in quotes");
      }
      parent.key = std::move(node);
      return;
    }
    node.key = std::move(parent.key->text);
    node.key_location = parent.key->location;
    parent.key.reset();
    if (node.key != "<<") {
      const auto [first, added] = parent.places.emplace(node.key, parent.node.children.size());
      if (!added) return require_repetition(parent.node.children[first->second], node);
      parent.node.children.push_back(std::move(node));
    } else if (const auto earlier = std::exchange(parent.merge_key, node.key_location)) {
      node.key_location.refuse("duplicate key \"<<\"; it is first given on line {}", earlier->line);
    } else if (node.kind == Kind::list) {
      parent.merged = std::move(node.children);
    } else {
      parent.merged.push_back(std::move(node));
    }
  }

  std::string_view text_;
  Location file_;
  std::vector<Node> documents_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  size_t values_ = 0;
  size_t text_bytes_ = 0;
  int document_start_ = -1;
};

[[noreturn]] void refuse_syntax(const YAML::Exception& error, const Builder& builder) {
  namespace messages = YAML::ErrorMsg;
  const Location where = builder.locate(error.mark);
  const Location* const open = builder.open_location();
  if (open != nullptr && error.msg == messages::END_OF_SEQ_FLOW) {
    open->refuse("this [ is not closed; put an item that holds {{ or [ in quotes");
  }
  if (open != nullptr && error.msg == messages::END_OF_MAP_FLOW) {
    open->refuse("this {{ is not closed, or a comma is missing near line {}", where.line);
  }
  // The value is not shown, since this is how a password, or the stars in its place, goes wrong.
  if (error.msg.starts_with(messages::UNKNOWN_ANCHOR) || error.msg == messages::ALIAS_NOT_FOUND) {
    const Node* const key = builder.open_key();
    where.refuse(
        "not valid YAML: {} starts with *, which makes it an alias, and no anchor has that name; "
        "put text that starts with * in quotes, and the real value in place of a *** that hides it",
        key != nullptr ? "the value of " + quote(key->text) : "this value");
  }
  if (error.msg == messages::MAP_VALUE) {
    where.refuse("unexpected \":\"; check this line's indentation, or put the value in quotes");
  }
  if (error.msg == messages::END_OF_MAP || error.msg == messages::END_OF_SEQ) {
    where.refuse("this does not line up with the entries above it; check indentation and quotes");
  }
  where.refuse("not valid YAML: {}", error.msg);
}

}  // namespace

std::vector<Node> parse_documents(std::string_view bytes, const std::string& source) {
  const Location file{std::make_shared<const std::string>(source), 1, 1};
  const std::string text = normalize(bytes, file);
  // Text that starts with { and is not JSON may still be YAML, unless its name says otherwise.
  if (lower(source).ends_with(".json") || (trim(text).starts_with('{') && is_json(text))) {
    return {tree_of_json(text, file)};
  }
  std::istringstream stream(text);
  Builder builder(text, file);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    refuse_typos(text, builder.locate(error.mark).line, file);
    refuse_syntax(error, builder);
  }
  std::vector<Node> documents = builder.take();
  if (documents.empty()) return {Node{.location = file}};
  // A typo on every line leaves one long scalar, which is valid YAML.
  if (documents[0].kind == Kind::scalar) refuse_typos(text, documents[0].location.line, file);
  return documents;
}

Node only_document(std::vector<Node> documents) {
  if (documents.size() > 1) {
    documents[1].location.refuse("a second document starts here, and a job file holds one job");
  }
  return std::move(documents.at(0));
}

Node parse(std::string_view bytes, const std::string& source) {
  return only_document(parse_documents(bytes, source));
}

}  // namespace sgang::yaml
