#include "launcher/provenance/hydra_settings.h"

#include "launcher/provenance/file_kinds.h"

namespace sgang::provenance {

void HydraSettings::add_directories_of(const std::vector<std::string>& words,
                                       const fs::path& beside) {
  for (const char* name : {"conf", "config", "configs"}) {
    for (const fs::path& above : {beside, files_.start()}) add_directory(above / name);
  }
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i - 1] == "config_path") add_directory(beside / words[i]);
  }
}

void HydraSettings::mention(const std::string& word) {
  if (mentioned_.contains(word)) return;
  for (const fs::path& part : fs::path(word)) {
    const std::string key = is_source(part) ? part.stem() : part;
    if (mentioned_.insert(key).second) take_named(key);
  }
}

void HydraSettings::add_directory(const fs::path& directory) {
  if (!directories_.insert(directory.lexically_normal()).second) return;
  constexpr size_t most_names = 1000;
  const std::set<std::string>& names = files_.names_in(directory);
  if (names.size() > most_names) return;
  for (const fs::path name : names) {
    if (is_code(name)) continue;
    const std::string key = is_source(name) ? name.stem() : name;
    unnamed_.emplace(key, directory / name);
    if (mentioned_.contains(key)) take_named(key);
  }
}

void HydraSettings::take_named(const std::string& key) {
  while (const auto named = unnamed_.extract(key)) {
    is_source(named.mapped()) ? found_(named.mapped()) : add_directory(named.mapped());
  }
}

}  // namespace sgang::provenance
