#pragma once

// Lists of hosts, and host files. Their names may belong to another cluster.

#include "launcher/command/dialects/reader.h"

namespace sgang::spec {

// In these a host's `ranks` are its slots. A host that is named again gets more.
// "a:2,b:2"
std::vector<LauncherHost> hosts_in_list(LauncherReader& reader, std::string_view option);
// Lines such as "a slots=2", "a:2" and "a".
std::vector<LauncherHost> hosts_in_file(LauncherReader& reader, std::string_view option);

// Fills the hosts in turn with the launcher's ranks, and works out its counts.
void fill_hosts(Launcher& launcher, const std::vector<LauncherHost>& slots);

// The same list or file with other names. A host that has none in `names` is left out.
std::string with_host_names(std::string_view text, char separator,
                            const std::map<std::string, std::string>& names);

}  // namespace sgang::spec
