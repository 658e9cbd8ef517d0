"""The C API, for a caller that carries on after an error. The cases are in misuse.cpp."""

import pytest

from harness.capi import program
from harness.supervisor import Supervisor


def generations_of(case, directory, threads=1):
    outcome = Supervisor(program("misuse", case), directory, ranks=2, threads=threads).run()
    assert outcome.state == "succeeded", outcome
    return outcome.generations


@pytest.mark.parametrize("case", ["old-sum", "old-sum-of-shards"])
def test_a_sum_of_an_earlier_generation_is_broken_until_it_begins_again(tmp_path, case):
    assert generations_of(case, tmp_path)[:2] == [[1, 2], [1, 3]]


def test_a_ticket_of_an_earlier_generation_is_broken_and_leaves_this_one_whole(tmp_path):
    assert generations_of("old-ticket", tmp_path) == [[1, 2], [1, 3]]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", ["unknown-ticket", "begun-again", "term-refused", "float64"])
def test_the_generation_goes_on(tmp_path, case, threads):
    assert generations_of(case, tmp_path, threads) == [[1, 2]]
