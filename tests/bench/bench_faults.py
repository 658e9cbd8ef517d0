"""Seeded random faults in the sandbox. Any run that ends with other weights fails the whole."""

import random
from collections import Counter

from harness import bench
from harness.faults import FROM_OUTSIDE, run_faults

INSIDE_A_RUN = 14


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10, help="of 20 faults each")
    options = parser.parse_args()

    tally: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.rounds):
        outside = random.Random(seed).sample(FROM_OUTSIDE, len(FROM_OUTSIDE))
        bench.note(f"seed {seed}: {INSIDE_A_RUN} kills from inside, then {', '.join(outside)}")
        tally += run_faults(seed, INSIDE_A_RUN) + run_faults(seed, outside)

    first_rung, disagreements = tally.pop("first rung"), tally.pop("disagreements", 0)
    assert disagreements > 0, "the survivors never disagreed on the step"
    # Each run has been asserted equal to its peer, so every fault was survived.
    rows = [
        bench.compare(kind, "undisturbed", [count], [count], "faults survived exactly")
        for kind, count in [*sorted(tally.items()), ("all", tally.total())]
    ]
    rows[-1] |= {"first_rung": first_rung, "disagreements": disagreements}
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
