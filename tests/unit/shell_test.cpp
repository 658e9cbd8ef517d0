#include "launcher/command/exit_status.h"
#include "launcher/command/shell_script.h"
#include "launcher/command/shell_words.h"
#include "launcher/jobfile/checks/sizes.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/plan/hooks.h"
#include "launcher/plan/task.h"
#include "launcher/process/process.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using Words = std::vector<std::string>;

// `give N` is a program that prints a line and exits with N.
class ShellRunner {
 public:
  ShellRunner() {
    write_file(directory_ / "give", "#!/bin/sh\necho gave $1\nexit $1\n");
    fs::permissions(directory_ / "give", fs::perms::owner_all);
  }

  process::Captured run(const Words& words) const {
    process::Command command{.arguments = words, .directory = directory_.path()};
    command.environment["PATH"] = directory_.path().native() + ":/usr/bin:/bin";
    return process::capture(command);
  }
  process::Captured checked(const Words& words) const {
    return run(spec::checked_shell_call(words));
  }
  int status(const std::string& script) const {
    return checked({"bash", "-c", script}).exit.status();
  }

 private:
  TemporaryDirectory directory_;
};

}  // namespace

TEST_CASE("a crash is the script's status, whatever follows it") {
  const ShellRunner shell;
  for (const char* script : {
           "give 3 | tee log",
           "give 3 2>&1 | grep -v gave | cat",
           "give 3 |& head -n 5",
           "give 3 | cat; exit 0",
           "give 3 | cat\nexit",
           "give 3 | grep -v x || exit 1",
           "give 3 | cat || give 0",
           "./give 3; give 0",
           "sh give 3 pip; give 0",
           "give 3 --version; echo",
           "env -u A timeout 9 nice -n 1 ./give 3; give 0",
           "C='give 3'; eval $C; echo done",
           "C='give 3'; eval \"$C 2>&1 | tee log\"",
           "give 3 --skill & wait",
           "trap 'echo bye' TERM; give 3 & wait; echo done",
           "give 3 & P=$!; give 0 & wait $P $!",
           "main() { give 3 | cat; return 0; }; main || exit",
           "bash -c 'give 3 | cat' && echo done",
           "give 3 | cat && give 0",
           "give 3 | cat || exit",
           "give 3; echo \"ended with $?\"",
           "./give 3; S=$?; echo \"ended with $S\"",
           "./give 3; S=$?; give 0; exit $S",
           "give 3 train sft.yaml; ./give 0",
           "give 3 2>&1 | tee log | tail; ./give 0",
           "./give 3\ngive 0 # a comment",
           "cd . && give 3 && echo fine; date",
           "{ give 3; echo done; } 2>&1 | tee log",
           "(give 3; echo done) >log; echo after",
           "for n in 3 0; do give $n; done",
           "for n in 3 0; do give $n; done | cat",
           "main() { give 3; echo done; }; main",
           "case x in x) give 3 | cat;; esac",
           "give 3 & give 0 & wait",
           "give 3 | cat & wait $!; echo done",
           "set -euo pipefail; give 3 && echo fine; echo done",
           "cat <<E | sh | cat\ngive 3\nE",
           "bash -c 'give 3 | cat'",
           "N=3; env bash -c \"cd . && give $N | cat\"",
           "sh -ec 'give 3 | cat; echo not reached'",
       }) {
    INFO(script);
    CHECK(shell.status(script) == 3);
  }
  CHECK(shell.checked({"env", "A=1", "sh", "-c", "give $1 | cat", "name", "3"}).exit.status() == 3);
  CHECK_THAT(shell.checked({"bash", "-c", "true\ngive 3\necho done"}).err, Contains("3 at line 2"));
}

TEST_CASE("what is no crash, or is seen to, leaves the status alone") {
  const ShellRunner shell;
  for (const char* script : {
           "yes | give 0",
           "set -e; seq 1000000 | head -n 1; give 0",
           "give 0 | grep absent | cat",
           "give 0 | grep absent; give 0",
           "mkdir .; ls absent; nvidia-smi | head; give 0",
           "give 3 || true; give 0",
           "give 3 | cat || true",
           "set -o pipefail; give 3 | cat || give 0",
           "give 3; absent; give 0",
           "give 0; ls absent | tail -n 1",
           "perl -e 'exit 3' && export A=1; give 0",
           "give 1 | head -n 1",
           "f() { if true; then ./give 3; fi; }; g() { f; }; until g; do break; done",
           "(./give 3) & wait $! || true",
           "trap : USR1; sh -c 'kill -USR1 $PPID' & wait $!; wait",
           "shopt -s extglob\nls !(a) | cat; yes | head -n 1",
           "give 3; if [ $? = 3 ]; then give 0; fi",
           "./give 3; S=$?; if ((S)); then give 0; fi",
           "./give 3; S=$?; T=$S; case $T in 3) give 0;; esac",
           "absent -p efa 2>&1 | head -n 3; perl -e 'exit 3' | tail -n 1; ./give 0",
           "give 3 | cat; test \"${PIPESTATUS[*]}\" = '3 0'",
           "for n in 3 0; do give $n && break; done",
           "if give 3; then exit 1; fi; ! give 3; give 0",
           "if give 3 | grep -q gave; then give 0; else exit 1; fi",
           "set +e; give 3; give 0",
           "f() { give 3; echo; }; f || true",
           "give 3 & give 0",
           "sh -c 'exec sleep 60' & kill $!; wait; give 0",
           "timeout 0.01 sleep 60; give 0",
           "[[ a =~ (a|b) ]] && ((1 | 2)) && echo 'a | b' $((1 << 2))",
       }) {
    INFO(script);
    CHECK(shell.status(script) == 0);
  }
  const std::string plain = "cd src && A=1 python train.py >log";
  CHECK(spec::with_status_checks(plain) == plain);
}

TEST_CASE("a program in a container is seen behind its runtime") {
  for (const char* start :
       {"apptainer exec --nv -B /a x.sif", "singularity exec --env A=1 x.sif"}) {
    const auto is_checked = [&](const std::string& command) {
      const std::string script = start + command + "; ./next";
      return spec::with_status_checks(script) != script;
    };
    CHECK(is_checked(" python train.py"));
    CHECK_FALSE(is_checked(" nvidia-smi"));
  }
}

TEST_CASE("a crash changes nothing that the script can see") {
  const ShellRunner shell;
  for (const char* script : {
           "if ./give 3 | cat; then echo yes; else echo no; fi",
           "set -e; give 3 | cat; give 0",
           "give 3 | cat && echo next $?",
           "set -u; ./give 3 | cat | sh -c 'cat; ./give 4'; echo $? ${PIPESTATUS[@]}",
           "set -u; give 3 | cat; echo $? ${PIPESTATUS[@]}",
           "./give 3 a; echo $? $_",
           "trap 'echo trapped' ERR; ./give 3; ./give 4 && echo no",
           "(./give 3; exit 0) && echo next; f() { ./give 3; echo; }; f && echo next",
           "bash -c 'give 3 | cat' && echo next",
           "f() { give $1 | cat; }; export -f f; echo 3 | xargs -I@ bash -c 'f @ | cat'",
           "f() { give 3 | cat; }; bash -c \"$(declare -f f); f\"",
           "set -a; f() { give 3 | cat; }; bash -c f",
           "X=; bash -c \"$X\n./give 3; echo ok\"",
           "X='./give 3 &'; bash -c \"$X\nwait; echo ok\"",
           "X='3; echo b'; bash -c \"false && ./give $X | cat; echo c\"",
           "echo bash -c 'give 3 | cat'",
       }) {
    INFO(script);
    const process::Captured checked = shell.checked({"bash", "-c", script});
    CHECK(checked.out == shell.run({"bash", "-c", script}).out);
    CHECK((checked.err.empty() || checked.err.starts_with("a program exited with")));
  }
}

TEST_CASE("a line for an image runs with its checks in bash, and as it was written in sh") {
  const ShellRunner shell;
  const std::string long_comment = "#" + std::string(spec::longest_argument, 'x');
  for (const std::string& ending : {std::string(), long_comment}) {
    const std::string script = "echo \"$0 $# $1\"\ngive 3 | tee log; echo 'the end' " + ending;
    Words call = spec::checked_shell_call({"bash", "-c", "--", script, "name", "a b"}, true);
    const process::Captured bash = shell.run(call);
    CHECK(bash.out == "name 1 a b\ngave 3\nthe end\n");
    CHECK(bash.exit.status() == 3);
    CHECK_THAT(bash.err, Contains("3 at line 2"));
    call[0] = "dash";
    const process::Captured sh = shell.run(call);
    CHECK(std::tuple(sh.exit.status(), sh.out, sh.err) == std::tuple(0, bash.out, std::string()));
  }
}

TEST_CASE("a hook fails for a crash in front of a pipe, and names its line") {
  const ShellRunner shell;
  const TemporaryDirectory directory;
  write_file(directory / "hook",
             plan::hook_script("teardown", "ls absent | tail\nyes | head -n 1\ngive 3 | cat"));
  const process::Captured result = shell.run({"bash", directory / "hook"});
  CHECK(std::pair(result.exit.status(), result.out) == std::pair(3, std::string("y\ngave 3\n")));
  CHECK_THAT(result.err, Contains("3 at line 3"));
}

TEST_CASE("a script that does not crash does the same with the checks as without") {
  Random random(11);
  const Words atoms{"give 0",
                    "echo 'a | b; c' \"$(echo x | tr x y)\" \\; $# \"$1\"",
                    "echo \"${U:-'}'}\" ${U:-\"}\"} $(case a in a) echo b;; esac) `echo c`",
                    "A=(1 2); echo ${A[1]} $'\\'|' # x | y\ngive 0",
                    "cat <<-'E' | cat\n\tgive 3 | )\n\tE\ngive 0",
                    "cat <(give 0) 2>&1",
                    "bash -c \"echo '$1' | cat; give 0\"",
                    "sh -c 'echo \"a\\tb\" | cat'"};
  const Words forms{"@; @",
                    "@ && @",
                    "@\n@",
                    "{ @\n} | cat",
                    "( @\n)",
                    "{ @\n} & wait",
                    "f() { @\n}; f",
                    "if @\nthen @\nfi",
                    "@ || @",
                    "for i in 1 2; do @\ndone|cat",
                    "case a in (a|b) @\n;; esac"};
  const std::function<std::string(int)> draw = [&](int depth) {
    if (depth == 0) return random.pick(atoms);
    std::string text;
    for (const char c : random.pick(forms)) text += c == '@' ? draw(depth - 1) : std::string(1, c);
    return text;
  };
  const ShellRunner shell;
  for (int i = 0; i < 60; ++i) {
    const std::string script = draw(random.between(1, 3));
    INFO(script);
    REQUIRE(spec::parse_script(script).understood);
    const Words call{"bash", "-c", script, "name", "an argument"};
    const process::Captured plain = shell.run(call);
    for (const bool in_image : {false, true}) {
      CAPTURE(in_image);
      const process::Captured checked = shell.run(spec::checked_shell_call(call, in_image));
      CHECK(std::tuple(checked.exit.status(), checked.out, checked.err) ==
            std::tuple(plain.exit.status(), plain.out, plain.err));
    }
    for (int j = 0; j < 30; ++j) CHECK_NOTHROW(spec::with_status_checks(random.mutate(script)));
  }
  for (const char* opening : {"(", "$(", "${a:-", "if ", "f() ", "{ ", "((", "\"$("}) {
    std::string deep;
    for (int i = 0; i < 20'000; ++i) deep += opening;
    CHECK_FALSE(spec::parse_script(deep).understood);
  }
}

TEST_CASE("a script may be longer than one argument") {
  const std::string script = "# " + std::string(300'000, 'x') + "\necho $0 $# \"$1\"; give 3 | cat";
  for (const char* name : {"bash", "sh"}) {
    const process::Captured result = ShellRunner().checked({name, "-c", script, "name", "a b"});
    CHECK(std::pair(result.exit.status(), result.out) ==
          std::pair(3, std::string("name 1 a b\ngave 3\n")));
  }
}

TEST_CASE("a rank is shown only its own MIG instance") {
  const spec::JobSpec job =
      spec::parse_job(
          "{name: j, command: x, framework: pytorch, roles: {w: {per_node: 2, gpus: 1}}}",
          "job.yaml", "/jobs", {.checkpoint_root = "/c"})
          .job;
  const plan::Placement placement({{"a", "10.0.0.1", 1}, {"a", "10.0.0.1", 2}}, "");
  const auto second_rank = [&](const char* devices) {
    auto seen =
        plan::task_environment(job, placement.place(1, false), {{"CUDA_VISIBLE_DEVICES", devices}});
    return Words{seen["CUDA_VISIBLE_DEVICES"], seen["LOCAL_RANK"], seen["SGANG_GPUS"]};
  };
  CHECK(second_rank("MIG-1a,MIG-2b") == Words{"MIG-2b", "0", "0"});
  CHECK(second_rank("0,1") == Words{"0,1", "1", "1"});
}

TEST_CASE("a stored job is read as it was, though a new one like it would be refused") {
  spec::JobSpec job =
      spec::parse_job("{name: j, command: x}", "job.yaml", "/jobs", {.checkpoint_root = "/c"}).job;
  job.secrets = {{"TOKEN", {.variable = "TOKEN"}}};
  job.command = {.arguments = {"train", "$OUT/a", "~/b", "${TOKEN}", "&&"}};
  job.slurm = {{"output", "/results-${RUN}/out"}};
  const std::string stored = spec::encode_submission({job});
  CHECK(spec::decode_submission(stored).job.command.arguments == job.command.arguments);
}

}  // namespace sgang::test
