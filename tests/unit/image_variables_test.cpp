#include "launcher/rank/container/image_variables.h"

#include "support/catch.h"

namespace sgang::rank {
namespace {

// What `name` is in a container, for a job that has changed the host's value to `jobs`.
std::string in_container(const std::string& name, const std::string& hosts,
                         const std::optional<std::string>& jobs, const std::string& images) {
  const ContainerConfig config{
      .python_package = "/opt/sgang/python", .forced = {name}, .host_values = {{name, hosts}}};
  process::Environment ranks;
  if (jobs) ranks[name] = *jobs;
  process::Environment environment{{name, images}};
  force_variables(config, ranks, environment);
  return spec::value_of(environment, name);
}

TEST_CASE("a job's library path keeps the GPU driver that Apptainer has brought") {
  const std::string name = "LD_LIBRARY_PATH";
  const std::string images = "/cuda:/.singularity.d/libs";
  CHECK(in_container(name, "", "/own", images) == "/own:/.singularity.d/libs");
  CHECK(in_container(name, "/host", std::nullopt, images) == "/.singularity.d/libs");
  CHECK(in_container(name, "/host", "/own:/host", images) == "/own:" + images);
  CHECK(in_container(name, "", "/own", "/cuda") == "/own");
}

TEST_CASE("a search path that extends the host's extends the image's") {
  CHECK(in_container("PATH", "/a:/b", "/x:/a:/b:/y", "/i") == "/x:/i:/y");
  CHECK(in_container("PATH", "/a", "/ab:/c/a", "/i") == "/ab:/c/a");
  CHECK(in_container("LD_PRELOAD", "", "x.so:", "i.so") == "x.so:i.so");
  CHECK(in_container("LD_PRELOAD", "", ":x.so", "") == "x.so");
  CHECK(in_container("LD_PRELOAD", "", "", "i.so").empty());
}

TEST_CASE("Python finds the job's modules, the image's, and then sgang's") {
  const std::string name = "PYTHONPATH";
  const std::string package = "/.sgang/share/sgang/python";
  CHECK(in_container(name, "", "/opt/sgang/python", "/i") == "/i:" + package);
  CHECK(in_container(name, "/h", "/h:/opt/sgang/python", "/i") == "/i:" + package);
  CHECK(in_container(name, "/h", "/own", "/i") == "/own:/i:" + package);
  CHECK(in_container(name, "/h", std::nullopt, "/i") == package);
}

}  // namespace
}  // namespace sgang::rank
