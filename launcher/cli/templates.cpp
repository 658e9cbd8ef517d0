#include "launcher/cli/templates.h"

#include "base/error.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/table.h"

namespace sgang::cli {
namespace {

fs::path templates() { return process::prefix() / "share/sgang/job-templates"; }

// By name. The other files there are the programs that these run.
std::map<std::string, std::string> template_files() {
  std::map<std::string, std::string> files;
  for (const fs::path name : list_directory(templates())) {
    if (name.extension() == ".yaml" || name.extension() == ".sbatch") files[name.stem()] = name;
  }
  return files;
}

// Its first line of comment.
std::string summary_of(const std::string& file) {
  for (const std::string& line : split(read_file(templates() / file), '\n')) {
    if (line.starts_with("# ")) return line.substr(2);
  }
  return "";
}

}  // namespace

void copy_templates(const fs::path& source, const std::vector<std::string>& names,
                    const fs::path& directory) {
  std::map<fs::path, std::string> wanted;
  for (const std::string& name : names) {
    const fs::path target = (directory / name).lexically_normal();
    const std::string& text = wanted[target] = read_file(source / name);
    if (fs::exists(target) && read_file(target) != text) {
      throw InputError("{} exists already; move it, or name another directory", target.native());
    }
  }
  make_directories(directory);
  for (const auto& [target, text] : wanted) {
    replace_file(target, text, Durability::cached);
    fmt::print("wrote {}\n", target.native());
  }
}

int new_job(const std::string& name, const std::string& directory) {
  const std::map<std::string, std::string> files = template_files();
  if (name.empty()) {
    Table table{{"TEMPLATE", "WHAT IT IS"}};
    for (const auto& [known, file] : files) table.push_back({known, summary_of(file)});
    print_table(table);
    return 0;
  }
  const auto found = files.find(fs::path(lower(name)).stem());
  if (found == files.end()) {
    std::vector<std::string> names;
    for (const auto& [known, file] : files) names.push_back(known);
    throw InputError("there is no template {}; {}", quote(name), suggest(name, names));
  }

  const std::string& main_file = found->second;
  const std::string main_text = read_file(templates() / main_file);
  std::vector<std::string> wanted = list_directory(templates());
  std::erase_if(wanted, [&](const std::string& file) {
    return file != main_file && main_text.find(file) == std::string::npos;
  });
  copy_templates(templates(), wanted, directory);
  return 0;
}

}  // namespace sgang::cli
