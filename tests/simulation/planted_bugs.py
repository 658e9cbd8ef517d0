"""Shows that the simulation finds bugs: plants each of these in a copy of the source, and
expects it to break a promise. `./dev simulate --planted` runs it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SCHEDULES = 200_000


class Bug(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str


BUGS = [
    Bug(
        "a job that gives up does not let its survivors save",
        "launcher/supervisor/core/regroup.cpp",
        "const bool survivors = agents_.roster.joined() > 0;",
        "const bool survivors = false;",
    ),
    Bug(
        "the last rank with the state may retire before another has it",
        "launcher/supervisor/core/roster.cpp",
        "const bool state_stays = counts_.staying_with_state > 0;",
        "const bool state_stays = true;",
    ),
    Bug(
        "a job moves while a program on a node that is cut off may still run",
        "launcher/supervisor/core/agents.cpp",
        "state.fenced_until = std::max(state.fenced_until, ended);",
        "state.fenced_until = std::min(state.fenced_until, ended);",
    ),
    Bug(
        "a supervisor that takes over does not send the Start that its predecessor owed",
        "launcher/supervisor/core/agents.cpp",
        "    start(slot, true);\n",
        "",
    ),
    Bug(
        "a launch that fails because of a preemption is taken for the job's own failure",
        "launcher/supervisor/core/exits.h",
        "reason, code, doubtful};",
        "reason, code, false};",
    ),
    Bug(
        "the survivors do not wait for rank 0's replacement",
        "launcher/supervisor/core/regroup.cpp",
        "context_.state.wait_for_rank_zero && rank_zero_can_come()",
        "context_.state.wait_for_rank_zero && rank_zero_can_come() && false",
    ),
    Bug(
        "a drain does not wait for the agents that are saving rescued state",
        "launcher/supervisor/core/gang.cpp",
        "beat != nullptr && beat->saving",
        "beat != nullptr && beat->saving && false",
    ),
    Bug(
        "a rescued script that keeps raising is started again and again",
        "launcher/supervisor/core/budget.cpp",
        "if (!failure.of_program || !is_own_error(failure)) return true;",
        "if (failure.of_program || !is_own_error(failure)) return true;",
    ),
]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "source"
        shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns("build", ".*"), symlinks=True)
        build = source / "build"
        run("cmake", "-GNinja", "-S", source, "-B", build, "-DSGANG_CUDA=OFF", "--log-level=ERROR")
        for bug in BUGS:
            text = (source / bug.file).read_text()
            (source / bug.file).write_text(text.replace(bug.right, bug.wrong))
            run("cmake", "--build", build, "--target", "simulate")
            simulate = [str(build / "tests/simulation/simulate"), "1", str(SCHEDULES)]
            found = subprocess.run(simulate, check=False, capture_output=True, text=True)
            missed += found.returncode != 1
            print(f"{bug.what}\n  {found.stdout.splitlines()[0]}", flush=True)
            (source / bug.file).write_text(text)
    print(f"found {len(BUGS) - missed} of {len(BUGS)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
