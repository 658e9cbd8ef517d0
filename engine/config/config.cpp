#include "engine/config/config.h"

#include "engine/config/config_json.h"

namespace sgang::engine {

ModelChoice ModelChoice::parse(const std::string& text) {
  if (const auto built_in = find_enum<ModelKind>(text)) return {*built_in};
  return {ModelKind::library, text};
}

SGANG_JSON_FIELDS(Config, train, checkpoint, settings, accept_changes, owner, threads, gpu,
                  needs_rdma)

std::string encode_config(const Config& config) { return dump_json(config); }
Config decode_config(std::string_view text) { return parse_json(text).get<Config>(); }

}  // namespace sgang::engine
