"""What keeps the simulation honest."""

import re
import subprocess

import pytest
from planted_bugs import BUGS, ROOT

from harness.paths import BUILD

# All that the pure parts may call outside themselves and the C++ library. Each is pure too.
MAY_CALL = re.compile(
    r"sgang::(counted|join|lower)\b|sgang::(spec|queue)::|sgang::store::Status::|"
    r"sgang::protocol::(difference_between|in_rank_order)|sgang::process::Exit::text|"
    r"sgang::plan::(Placement::|as_seen_by_others)|sgang::slurm::Job(Id|Info)::|"
    r"(typeinfo for |vtable for |void )?(fmt|std|__cxxabiv1)::|operator (new|delete)|"
    r"__cxa_|__gxx_|_Unwind_|__dso_handle|__libc_single_threaded|__stack_chk|_GLOBAL_OFFSET|"
    r"(mem(cpy|move|cmp|chr|set)|str(len|cmp)|exp|bcmp)$"
)
NEVER = re.compile(r"clock|filesystem|stream|::thread|random_device|vprint|RecordAccess|Observer")


@pytest.mark.parametrize("part", ["core", "state"])
def test_a_pure_part_calls_no_system_and_reads_no_clock(part):
    listing = ("nm", "--demangle", "--undefined-only", "--format=just-symbols")
    library = BUILD / f"launcher/libsgang_{part}.a"
    symbols = subprocess.check_output([*listing, library], text=True).splitlines()
    assert any(symbol.startswith("sgang::") for symbol in symbols)
    names = {symbol.partition("(")[0] for symbol in symbols if symbol and not symbol.endswith(":")}
    assert sorted(name for name in names if not MAY_CALL.match(name) or NEVER.search(name)) == []


@pytest.mark.parametrize("bug", BUGS, ids=range(len(BUGS)))
def test_each_bug_can_still_be_planted(bug):
    assert (ROOT / bug.file).read_text().count(bug.right) == 1


def test_a_seed_replays_exactly():
    trace = [BUILD / "tests/simulation/simulate", "--trace", "7"]
    first = subprocess.check_output(trace, text=True)
    assert "FAULT" in first
    assert subprocess.check_output(trace, text=True) == first
