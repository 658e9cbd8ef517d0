#include "launcher/cli/site_files.h"

#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/process/process.h"

namespace sgang::cli {
namespace {

spec::Site read_site() {
  spec::Site site;
  const auto add = [&](const fs::path& path, bool required) {
    if (!required && ::access(path.c_str(), F_OK) != 0) return;
    std::string text;
    try {
      text = read_file(path, yaml::largest_file + 1);
    } catch (const Error& error) {
      throw InputError("{}", error.what());
    }
    site.add(text, fs::absolute(path));
  };
  add("/etc/sgang/site.yaml", false);
  add(process::prefix() / "etc/sgang/site.yaml", false);
  if (const auto named = get_env("SGANG_SITE")) add(*named, true);
  const std::string own = get_env("HOME").value_or("") + "/.config";
  add(fs::path(get_env("XDG_CONFIG_HOME").value_or(own)) / "sgang/site.yaml", false);
  return site;
}

}  // namespace

const spec::Site& site() {
  static const spec::Site once = read_site();
  return once;
}

std::string site_home() { return spec::expand(site().home, process::current_environment()); }

}  // namespace sgang::cli
