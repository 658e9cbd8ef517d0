#include "launcher/job/submission.h"

#include "launcher/job/result_settings.h"
#include "launcher/jobfile/canonical.h"
#include "support/random_jobs.h"

namespace sgang::test {
namespace {

// What no key of a job file holds.
auto beside_the_keys(const spec::Submission& submission) {
  const spec::JobSpec& job = submission.job;
  const spec::Policy& policy = job.policy;
  return std::tuple(submission.id, submission.resume, submission.fresh, submission.other_command,
                    submission.continues, submission.keeps_group, job.directory, job.snapshot,
                    job.stage, job.array_index, job.ranks(), policy.requeues, policy.joining_jobs,
                    policy.poll, policy.sandbox, policy.dashboard, job.ports, job.confines_gpus);
}

std::vector<std::string> fixture_lines(const char* name) {
  return split(trim(read_file(fs::path(SGANG_UNIT_TESTS) / name)), '\n');
}

TEST_CASE("a stored job comes back with every key, and without its secrets' values") {
  RandomJobs jobs(1);
  Random random(2);
  const auto coin = [&] { return random.below(2) == 0; };
  for (int i = 0; i < 300; ++i) {
    spec::Submission submission{jobs.next(), "j/1", coin(), coin(), coin(), coin(), coin()};
    spec::JobSpec& job = submission.job;
    if (coin()) {
      job.policy = {random.between(0, 9), random.between(0, 9), spec::Seconds(90), coin(), coin()};
      job.ports = {60001, 63000};
      job.confines_gpus = true;
      job.array_index = random.below(9);
      job.snapshot = "/home/code/1";
      job.stage = "/home/jobs/j/1";
    }
    const std::string text = spec::encode_submission(submission);
    CAPTURE(text);
    REQUIRE_THAT(text, !Contains("hunter2") && !Contains("\n"));
    const spec::Submission again = spec::decode_submission(text);
    REQUIRE(spec::canonical_job(again.job) == spec::canonical_job(job));
    REQUIRE((beside_the_keys(again) == beside_the_keys(submission)));
  }
  // This one is read into the other keys, and is not stored.
  CHECK(jobs.unused() == std::vector<std::string>{"train.deepspeed_config"});
}

// The three files have a line for each job. The second and the third are what the release that
// wrote format 1 made of the first.
TEST_CASE("jobs in both formats are the same jobs, with the settings that their checkpoints hold") {
  const auto first = fixture_lines("stored-v1/jobs.jsonl");
  const auto settings = fixture_lines("stored-v1/settings.jsonl");
  const auto second = fixture_lines("stored-v2/jobs.jsonl");
  REQUIRE(first.size() > 10);
  for (size_t i = 0; i < first.size(); ++i) {
    CAPTURE(i);
    const spec::Submission old = spec::decode_submission(first[i]);
    CHECK(spec::encode_submission(old) ==
          spec::encode_submission(spec::decode_submission(second.at(i))));
    CHECK(dump_json(spec::result_settings(old.job)) == settings.at(i));
  }
}

TEST_CASE("a stored job that a job file could not describe is read all the same") {
  const std::string job = R"({"name": "-", "slurm": {"chdir": "/x"}, "launch": "per-rank",
      "roles": {"a": {"replicas": 3, "nodes": 2, "per_node": 2, "gpus": 99}, "b": {"replicas": 1}},
      "command": ["torchrun", "--nnodes=7", "a.py"], "reproducible": true, "success": "nobody"})";
  CHECK_THROWS_AS(spec::parse_job(job, "job.json", "/jobs", {}), InputError);
  const spec::Submission old = spec::decode_submission(
      R"({"version": 1, "id": "", "resume": false, "fresh": false, "directory": "/jobs", "job": )" +
      job + "}");
  for (const auto& read : {old, spec::decode_submission(spec::encode_submission(old))}) {
    CHECK(read.job.ranks() == 4);
    CHECK(read.job.roles.front().gpus.count == 99);
    CHECK(read.job.slurm == spec::SlurmOptions{{"chdir", "/x"}});
    CHECK(read.job.success == "nobody");
  }
}

TEST_CASE("a damaged stored job is an Error, and a later format says to upgrade") {
  Random random(3);
  for (const char* name : {"stored-v1/jobs.jsonl", "stored-v2/jobs.jsonl"}) {
    const auto lines = fixture_lines(name);
    int refused = 0;
    for (int i = 0; i < 300; ++i) {
      try {
        const spec::Submission read = spec::decode_submission(random.mutate(random.pick(lines)));
        REQUIRE_FALSE(read.job.roles.empty());
      } catch (const Error&) {
        ++refused;
      }
    }
    CHECK(refused > 100);
  }
  CHECK_THROWS_WITH(spec::decode_submission(R"({"version": 3})"), Contains("upgrade sgang"));
}

TEST_CASE("a server role that sgang adds cannot take a policy that train does not have") {
  const char* const text =
      "{name: j, train: {data: d, strategy: ps}, restart: {policy: always}, roles: {w: {restart: "
      "never}}}";
  CHECK_THROWS_WITH(spec::parse_job(text, "job.yaml", "/jobs", {}), Contains("is for a command"));
}

TEST_CASE("recovery in place is allowed for exactly the commands that may use sgang.Run") {
  RandomJobs jobs(4);
  std::set<bool> seen;
  for (int i = 0; i < 80; ++i) {
    const spec::JobSpec job = jobs.next();
    const std::string text = spec::canonical_job(job);
    CAPTURE(text);
    bool accepted = true;
    try {
      spec::parse_job(text, "job.json", "/jobs", {.overrides = {"checkpoint.keep=2"}});
    } catch (const InputError& error) {
      accepted = !Contains("sgang.Run").match(error.what());
    }
    REQUIRE(job.allows_recovery_in_place() == accepted);
    seen.insert(accepted);
  }
  CHECK(seen.size() == 2);
  // TensorFlow's default for `success` must not contradict sgang.Run.
  CHECK(spec::parse_job("{name: j, command: x, framework: tensorflow, reproducible: true}",
                        "job.yaml", "/jobs", {})
            .job.allows_recovery_in_place());
}

}  // namespace
}  // namespace sgang::test
