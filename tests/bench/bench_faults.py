"""Seeded random faults in the sandbox. Any run that ends with other weights fails the whole."""

import random
from collections import Counter

from harness import bench
from harness.faults import FROM_OUTSIDE, STRATEGIES, run_faults, run_overlapping

INSIDE_A_RUN = 14
BURSTS = 3  # of three faults each


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10, help="of 29 faults each")
    parser.add_argument("--strategy", choices=STRATEGIES, action="append", help="default: in turn")
    options = parser.parse_args()

    # Only allreduce has the first rung throughout, so it has every other round.
    strategies = options.strategy or [s for other in STRATEGIES[1:] for s in ("allreduce", other)]
    tally: Counter[str] = Counter()
    by_strategy: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.rounds):
        outside = random.Random(seed).sample(FROM_OUTSIDE, len(FROM_OUTSIDE))
        strategy = strategies[(seed - options.seed) % len(strategies)]
        bench.note(
            f"seed {seed}, {strategy}: {INSIDE_A_RUN} kills from inside, then {', '.join(outside)}"
        )
        tally += run_faults(seed, INSIDE_A_RUN, strategy=strategy)
        tally += run_faults(seed, outside, strategy=strategy)
        tally += run_overlapping(seed, BURSTS, strategy=strategy)
        by_strategy[strategy] += INSIDE_A_RUN + len(outside) + 3 * BURSTS

    first_rung, disagreements = tally.pop("first rung", 0), tally.pop("disagreements", 0)
    assert disagreements > 0 or options.strategy, "the survivors never disagreed on the step"
    # Each run has been asserted equal to its peer, so every fault was survived.
    rows = [
        bench.compare(kind, "undisturbed", [count], [count], "faults survived exactly")
        for kind, count in [*sorted(tally.items()), *by_strategy.items(), ("all", tally.total())]
    ]
    rows[-1] |= {"first_rung": first_rung, "disagreements": disagreements}
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
