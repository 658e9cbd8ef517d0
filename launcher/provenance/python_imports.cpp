#include "launcher/provenance/python_imports.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "launcher/provenance/words.h"

namespace sgang::provenance {

void PythonImports::add_repository() {
  add_root(files_.start() / "src");
  for (fs::path folder = files_.start(); folder.has_relative_path();
       folder = folder.parent_path()) {
    if (std::ranges::all_of(std::array{".git", "pyproject.toml", "setup.py"}, [&](auto name) {
          return files_.type_of(folder / name) == fs::file_type::not_found;
        }))
      continue;
    add_root(folder);
    return add_root(folder / "src");
  }
}

void PythonImports::follow_python_path(std::string_view text) {
  constexpr std::string_view lead = "PYTHONPATH=";
  for (size_t at = 0; (at = text.find(lead, at)) != text.npos;) {
    at += lead.size();
    for (const fs::path entry : words_of(text.substr(at, text.find_first_of(" ;\n", at) - at))) {
      add_root(files_.start() / entry);
      // The entry may have followed something like $(pwd), so try it as a relative path too.
      add_root(files_.start() / entry.relative_path());
    }
  }
}

void PythonImports::follow_module(const std::string& module, const fs::path& beside) {
  if (module == "sgang" || module.starts_with("sgang.")) return;
  std::set<fs::path> roots = roots_;
  roots.insert(visited_.begin(), visited_.end());
  roots.insert(beside);
  for (fs::path at : roots) {
    for (const std::string& part : split(module, '.')) {
      if (part.empty()) continue;
      const std::set<std::string>& names = files_.names_in(at);
      at /= part;
      if (names.contains(part + ".py")) found_(at.native() + ".py");
      if (!names.contains(part)) break;
      add_package(at);
    }
  }
}

void PythonImports::follow_source(const std::string& text, const fs::path& beside) {
  std::vector<fs::path> above{beside};
  if (text.find("sys.path") != std::string::npos || text.find("rootutils") != std::string::npos) {
    // It may compute the folder from its own path.
    for (const char* up : {"..", "../.."}) add_root(above.emplace_back(beside / up));
  }
  for (const std::string& line : split(text, '\n')) {
    const std::string_view statement = trim(line);
    if (statement.starts_with("sys.path")) {
      for (const fs::path word : words_of(statement)) {
        add_root(files_.start() / word);
        for (const fs::path& folder : above) add_root(folder / word.relative_path());
      }
    }
    if (!statement.starts_with("import ") && !statement.starts_with("from ")) continue;
    const std::vector<std::string> words = words_of(statement);
    for (size_t i = 1; i < words.size(); ++i) {
      follow_module(words[0] == "from" && i > 1 ? words[1] + "." + words[i] : words[i], beside);
    }
  }
}

// All of it, since a package may import its parts by names that it computes.
void PythonImports::add_package(const fs::path& directory) {
  if (!packages_.insert(directory.lexically_normal()).second) return;
  if (files_.type_of(directory / "__init__.py") != fs::file_type::regular) return;
  for (const std::string& name : files_.names_in(directory)) {
    name.ends_with(".py") ? found_(directory / name) : add_package(directory / name);
  }
}

// Not a folder of installed libraries.
void PythonImports::add_root(const fs::path& given) {
  const fs::path root = (given / "").lexically_normal().parent_path();
  constexpr size_t most_roots = 32;
  if (roots_.size() >= most_roots || root.native().ends_with("-packages")) return;
  const std::set<std::string>& names = files_.names_in(root);
  const auto is_installed = [](const std::string& name) { return name.ends_with(".dist-info"); };
  if (!names.empty() && std::ranges::none_of(names, is_installed)) roots_.insert(root);
}

}  // namespace sgang::provenance
