"""How often `check` cries wolf on right Hessians, and how often it catches a planted error.

python -m benchmarks.gate_survey [COUNT] [FIRST_SEED]
"""

from collections import Counter, defaultdict

import click

import hesscli
from hesscli.engine.exact import exact_hessian
from tests.gate.hard_networks import findings_for, hard_objective, planted_engine_errors, planted_errors
from tests.loaders.saved_by_keras import REFERENCE


def verdict(findings):
    return "passed" if findings.failure is None else findings.failure.cause


@click.command()
@click.argument("count", default=200)
@click.argument("first_seed", default=0)
def main(count, first_seed):
    """Survey COUNT seeded networks: every activation and loss, unscaled inputs, saturated and dead units."""
    tallies = defaultdict(Counter)
    for seed in range(first_seed, first_seed + count):
        objective = hard_objective(seed)
        default = verdict(findings_for(objective))
        if default != "passed":
            print(f"seed {seed}: {default}")
        tallies["Default check"][default] += 1
        narrow = exact_hessian(objective).astype("float32")
        tallies["Float32 copy"][verdict(findings_for(objective, narrow))] += 1
        tallies["0.1% in one block of a user's matrix"].update(planted_errors(objective))
        tallies["0.1% in one block of ours"].update(planted_engine_errors(objective))
    for case in (case for case in REFERENCE if case.name.startswith(("dense", "graph"))):
        objective = hesscli.load(next(case.glob("model.*")), data=case / "data.npz").objective()
        tallies["0.1% in one block, on trained models"].update(planted_errors(objective))
    for name, tally in tallies.items():
        shares = (f"{result} {n:,} ({n / tally.total():.1%})" for result, n in tally.most_common())
        print(f"{name}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
