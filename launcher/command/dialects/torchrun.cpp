#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "launcher/command/dialects/dialects.h"

namespace sgang::spec {
namespace {

constexpr OptionSyntax torchrun_syntax{
    .flags = "help|h standalone module|m no-python run-path use-env virtual-local-rank",
    .values =
        "nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts "
        "monitor-interval start-method event-log-handler role log-dir redirects|r tee|t "
        "local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters node-rank "
        "master-addr master-port local-addr logs-specs numa-binding signals-to-handle "
        "shutdown-timeout"};

// PET_NNODES stands for --nnodes, and so on. The command's own options come later, and win.
void add_pet_options(LauncherReader& reader) {
  std::vector<LauncherOption>& options = reader.launcher.options;
  for (const std::string_view list : {torchrun_syntax.flags, torchrun_syntax.values}) {
    for (const std::string& entry : split(list, ' ')) {
      const std::string name = split(entry, '|')[0];
      std::string variable = "PET_" + name;
      for (char& c : variable) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
      const std::string value = value_of(reader.setting.environment, variable);
      if (!value.empty() && (list != torchrun_syntax.flags || value != "0"))
        options.insert(options.begin(), {.name = name, .values = {value}});
    }
  }
}

void read_torchrun_counts(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  if (const auto nodes = reader.value("nnodes"); nodes && std::ranges::count(*nodes, ':') == 1) {
    const int least = reader.number_in("nnodes", split(*nodes, ':')[0]).value_or(1);
    const int most = reader.number_in("nnodes", split(*nodes, ':')[1], least).value_or(least);
    if (least == most) launcher.nodes = least;
    if (least < most) std::tie(launcher.least_nodes, launcher.most_nodes) = std::pair(least, most);
  } else {
    launcher.nodes = reader.number("nnodes").value_or(0);
  }
  const std::string each = reader.value("nproc-per-node").value_or("");
  if (is_one_of("gpu xpu npu", each)) {
    launcher.counts = Launcher::Counts::gpus;
    launcher.uses_gpus = each == "gpu";
  } else if (is_one_of("auto cpu", each)) {
    launcher.counts = each == "cpu" ? Launcher::Counts::cpus : Launcher::Counts::gpus_or_cpus;
  } else {
    launcher.per_node = reader.number("nproc-per-node").value_or(0);
  }
  launcher.restarts = reader.number("max-restarts", 0).value_or(0);
}

void read_torchrun_rendezvous(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  launcher.standalone = reader.has("standalone");
  launcher.static_rendezvous = !launcher.standalone && (!reader.has("rdzv-backend") ||
                                                        reader.value("rdzv-backend") == "static");
  const bool unknown = launcher.counts_by_variable;
  launcher.node_rank = reader.number("node-rank", 0);
  reader.number("master-port", 0);
  launcher.counts_by_variable = unknown;
  const std::string endpoint = reader.value("rdzv-endpoint").value_or("");
  if (endpoint.starts_with('[')) {
    launcher.master = endpoint.substr(1, endpoint.find(']') - 1);
  } else if (!endpoint.empty()) {
    launcher.master = endpoint.substr(0, endpoint.rfind(':'));
  } else if (launcher.static_rendezvous) {
    launcher.master = reader.value("master-addr").value_or("");
  }
}

// The workers' output is in sgang's logs. Only torchrun keeps it back, or writes files of its own.
void read_torchrun_logs(LauncherReader& reader) {
  const auto streams = [&](const char* name) {
    return reader.has(name) ? to_number<int>(reader.value(name).value_or("")) : 0;
  };
  const auto hidden = streams("redirects");
  const auto shown = streams("tee");
  if (!shown) reader.leave_to_launcher("tee");
  if (!hidden || (*hidden & ~shown.value_or(0)) != 0) reader.leave_to_launcher("redirects");
  if (shown != 0) reader.leave_to_launcher("log-dir local-ranks-filter");
}

}  // namespace

void read_torchrun(LauncherReader& reader) {
  Launcher& launcher = reader.launcher;
  reader.read_options(torchrun_syntax);
  add_pet_options(reader);
  read_torchrun_counts(reader);
  read_torchrun_rendezvous(reader);
  read_torchrun_logs(reader);
  reader.leave_to_launcher(
      "duplicate-stdout-filters duplicate-stderr-filters event-log-handler logs-specs "
      "numa-binding virtual-local-rank");
  reader.choose_start();
  reader.set_variables(
      "role=ROLE_NAME rdzv-id=TORCHELASTIC_RUN_ID max-restarts=TORCHELASTIC_MAX_RESTARTS "
      "signals-to-handle=TORCHELASTIC_SIGNALS_TO_HANDLE");
  // It passes --local_rank before PyTorch 2, and --local-rank since.
  if (launcher.name == "torch.distributed.launch" && !reader.has("use-env"))
    launcher.starts = Launcher::Starts::itself;
}

}  // namespace sgang::spec
