// A container's env and envFrom.

#include <cmath>

#include "base/text.h"
#include "launcher/import/kubernetes/pod.h"
#include "launcher/job/expand.h"

namespace sgang::import {
namespace {

class EnvironmentReader {
 public:
  EnvironmentReader(const Metadata& pod, const PodContext& context, Pods& pods, Warnings& warnings)
      : pod_(pod), context_(context), pods_(pods), warnings_(warnings) {}

  Scope read(Object& container) {
    container_ = container.text("name");
    for (Object& source : container.objects("envFrom")) take_all(source);
    for (Object& variable : container.objects("env")) take_one(variable);
    pods_.set_variables(std::move(variables_));
    for (const auto& [name, value] : context_.operators) scope_[name] = value;
    return std::move(scope_);
  }

 private:
  bool is_operators(const Node& name) {
    if (!context_.operators.contains(name.text)) return false;
    warnings_.add(name.location, name.text + " is ignored: sgang sets it, as the operator would");
    return true;
  }

  void count(const Node& name, size_t value_size) {
    if (size_ += name.text.size() + value_size; size_ <= yaml::most_text) return;
    name.location.refuse("more than the limit of {} KiB of variables", yaml::most_text >> 10);
  }

  void set(const Node& name, const Phrase& value) {
    if (is_operators(name)) return;
    count(name, value.size());
    const std::string text = value.for_job();
    if (!is_utf8(text) || text.find('\0') != std::string::npos) {
      name.location.refuse("the value of {} is not text", name.text);
    }
    scope_[name.text] = value;
    variables_.push_back({name.text, scalar(name.location, text)});
  }

  void set_secret(const Node& name, const Node& secret, const std::string& key) {
    if (is_operators(name)) return;
    count(name, key.size());
    scope_[name.text] = Phrase::variable(name.text);
    variables_.push_back({name.text, context_.catalog.secret_key(secret, key, warnings_), true});
  }

  // Null if there is none, and that is allowed.
  const Catalog::Data* data_of(const Field& name, bool is_secret, bool may_be_missing) {
    const Catalog::Data* const data =
        is_secret ? context_.catalog.secret(name.text()) : context_.catalog.config_map(name.text());
    if (data != nullptr || may_be_missing) return data;
    place_of(name).refuse("no file has the {} {}; name its file beside this one",
                          is_secret ? "Secret" : "ConfigMap", quote(name.text()));
  }

  void leave_unset(const Field& name) {
    warnings_.add(place_of(name),
                  fmt::format("no file has this optional value from {}, so it is not set",
                              quote(name.text())));
  }

  void take_all(Object& source) {
    const std::string prefix = source.text("prefix");
    const auto secret = source.take("secretRef");
    Object reference(secret ? *secret : source.require("configMapRef"), warnings_);
    source.finish();
    const Field from = reference.require("name");
    const Catalog::Data* const data =
        data_of(from, secret.has_value(), reference.is_true("optional"));
    reference.finish();
    if (data == nullptr) return leave_unset(from);
    for (const auto& [key, value] : *data) {
      const Node name = scalar(value.location, prefix + key);
      if (!spec::is_variable_name(name.text)) {
        value.location.refuse(
            "envFrom would set {}, and a job's variables have only letters, digits and _ in their "
            "names; rename the key, or take the others one by one under env",
            quote(name.text));
      }
      secret ? set_secret(name, from.node(), key) : set(name, Phrase(value.text));
    }
  }

  void take_one(Object& variable) {
    const Field name = variable.require("name");
    name.text();
    const auto value = variable.take("value");
    Object from = variable.object("valueFrom");
    variable.finish();
    if (from.empty()) return set(name.node(), value ? substitute_in(*value, scope_) : Phrase());
    if (value && !value->text().empty()) from.where().refuse("give value or valueFrom, not both");
    if (const auto field = from.take("fieldRef")) {
      set(name.node(), pod_field({*field, warnings_}));
    } else if (const auto amount = from.take("resourceFieldRef")) {
      set(name.node(), pod_resource({*amount, warnings_}));
    } else if (const auto secret = from.take("secretKeyRef")) {
      take_key(name.node(), {*secret, warnings_}, true);
    } else if (const auto setting = from.take("configMapKeyRef")) {
      take_key(name.node(), {*setting, warnings_}, false);
    }
    from.finish();
  }

  void take_key(const Node& name, Object reference, bool is_secret) {
    const Field from = reference.require("name");
    const std::string key = reference.require("key").text();
    const bool optional = reference.is_true("optional");
    reference.finish();
    const Catalog::Data* const data = data_of(from, is_secret, optional || is_secret);
    if (optional && (data == nullptr || !data->contains(key))) return leave_unset(from);
    if (is_secret) return set_secret(name, from.node(), key);
    if (!data->contains(key)) {
      place_of(from).refuse("the ConfigMap {} has no key {}", quote(from.text()), quote(key));
    }
    set(name, Phrase(data->at(key).text));
  }

  Phrase pod_field(Object reference) {
    const Field field = reference.require("fieldPath");
    reference.take("apiVersion");
    reference.finish();
    const std::string path = field.text();
    Phrase index = Phrase::variable("SGANG_ROLE_INDEX");
    if (path == "metadata.namespace") return Phrase(context_.job.name_space);
    if (path == "spec.nodeName") return Phrase::variable("SLURMD_NODENAME");
    if (path == "metadata.name") {
      Phrase name(context_.job.name.text + "-");
      name.add(Phrase::variable("SGANG_ROLE"));
      name.add("-");
      name.add(index);
      return name;
    }
    if (is_one_of("status.podIP status.hostIP status.podIPs status.hostIPs", path)) {
      return Phrase::variable("SGANG_NODE_ADDR");
    }
    const Words parts = split(path, '\'');
    if (parts.size() != 3 || !is_one_of("metadata.labels[ metadata.annotations[", parts[0])) {
      place_of(field).refuse("a rank has nothing like {}", quote(path));
    }
    if (parts[1].ends_with("replica-index") || parts[1].ends_with("job-completion-index"))
      return index;
    if (parts[1].ends_with("replica-type") || parts[1].ends_with("replicatedjob-name"))
      return Phrase::variable("SGANG_ROLE");
    if (parts[1].ends_with("job-name") || parts[1].ends_with("jobset-name"))
      return Phrase(context_.job.name.text);
    const bool label = parts[0] == "metadata.labels[";
    return Phrase(spec::value_of(label ? pod_.labels : pod_.annotations, parts[1]));
  }

  Phrase pod_resource(Object reference) const {
    const Field field = reference.require("resource");
    const bool cpu =
        field.choice({"limits.cpu", "requests.cpu", "limits.memory", "requests.memory"})
            .ends_with("cpu");
    const auto divisor = reference.take("divisor");
    if (const auto other = reference.take("containerName");
        other && !other->text().empty() && other->text() != container_) {
      place_of(*other).refuse("a container is told only its own resources here; write the amount");
    }
    reference.finish();
    const Resources& has = pods_.resources;
    if (!cpu && has.mebibytes == 0) place_of(field).refuse("the container asks for no memory");
    const double amount = cpu ? std::max(has.cpus, 1) : static_cast<double>(has.mebibytes << 20);
    const double unit = divisor && quantity_in(*divisor) > 0 ? quantity_in(*divisor) : 1;
    return Phrase(fmt::format("{:.0f}", std::ceil(amount / unit - 1e-6)));
  }

  const Metadata& pod_;
  const PodContext& context_;
  Pods& pods_;
  Warnings& warnings_;
  std::string container_;
  Scope scope_;
  std::vector<Variable> variables_;
  size_t size_ = 0;
};

}  // namespace

Phrase substitute_in(const Field& field, const Scope& scope) {
  const std::string text = field.text();
  try {
    return substitute(text, scope);
  } catch (const InputError& error) {
    place_of(field).refuse("{}", error.what());
  }
}

Scope read_environment(Object& container, const Metadata& pod, const PodContext& context,
                       Pods& pods) {
  return EnvironmentReader(pod, context, pods, container.warnings()).read(container);
}

}  // namespace sgang::import
