#include "base/json.h"

#include <unordered_map>
#include <vector>

#include "base/error.h"

namespace sgang {
namespace {

// Builds what the parser reads. The library's own builder searches all of an object's keys to add
// one, which is too slow for a list of tensors.
class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(Json& root) : next_(&root) {}

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(int64_t value) override { return put(value); }
  bool number_unsigned(uint64_t value) override { return put(value); }
  bool number_float(double value, const std::string& /*text*/) override { return put(value); }
  bool string(std::string& value) override { return put(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Json::object()); }
  bool start_array(size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return open_.pop_back(), true; }
  bool end_array() override { return open_.pop_back(), true; }
  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

  // Of two equal keys, the later has the last word.
  bool key(std::string& name) override {
    auto& [object, places] = open_.back();
    auto& members = object->get_ref<Json::object_t&>();
    const auto [place, fresh] = places.try_emplace(name, std::ssize(members));
    if (fresh) members.emplace_back(std::move(name), nullptr);
    next_ = &std::next(members.begin(), place->second)->second;
    return true;
  }

 private:
  struct Container {
    Json* value = nullptr;
    std::unordered_map<std::string, ptrdiff_t> places;  // of an object's keys
  };

  bool put(Json value) {
    if (!open_.empty() && open_.back().value->is_array())
      next_ = &open_.back().value->emplace_back();
    *next_ = std::move(value);
    return true;
  }
  bool open(Json empty) {
    constexpr size_t deepest = 64;
    if (open_.size() == deepest) throw Error("JSON nested more than {} deep", deepest);
    put(std::move(empty));
    open_.push_back({next_, {}});
    return true;
  }

  Json* next_;
  std::vector<Container> open_;
};

}  // namespace

Json parse_json(std::string_view text) {
  Json value;
  Builder builder(value);
  if (!Json::sax_parse(text, &builder)) throw Error("not valid JSON");
  return value;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sgang
