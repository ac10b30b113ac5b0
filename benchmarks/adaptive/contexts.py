"""Traffic that changes between short and long contexts, in a simulated engine.

The long one is a published case: at 185,000 tokens, DFlash gave 16 tokens a second, against 71
with no drafter (vllm#54691). The other times, and the acceptance, are made up.
"""

from statistics import fmean

from app.speculation.policy import k_values_up_to
from benchmarks.serving.report import table
from testkit.simulator import EngineSimulator, World

K_VALUES, STEPS, CHANGES = k_values_up_to(7, graphs=True), 100, 12
SHORT, LONG = 1000, 185_000
# The two steps that are in flight at a change to long contexts take a seventh of a run.
MIN_SHARE = 0.8


def set_context(world: World, tokens: int) -> None:
    rate, at_zero, at_seven = (0.5, 1 / 71, 2 / 16) if tokens == LONG else (0.75, 0.006, 0.009)
    world.survival = lambda k: [rate**position for position in range(1, k + 1)]
    # A block drafter's pass costs the same at any K.
    world.seconds = lambda _, k: at_zero + (at_seven - at_zero) * (0.65 + 0.05 * k) * (k > 0)


def shares_of_best(seed: int, knows_context: bool) -> list[float]:
    """For each run of `STEPS` steps, short and long in turn: its speed ÷ that of its best K."""
    world = World(lambda *_: 1, lambda _: (), drafts_late=True)
    simulator, shares = EngineSimulator(world, K_VALUES, 7, seed), []
    for tokens in [SHORT, LONG] * (CHANGES // 2):
        set_context(world, tokens)
        world.context = tokens if knows_context else SHORT
        shares.append(simulator.run(STEPS).throughput / max(map(world.throughput, K_VALUES)))
    return shares


def report(seeds: int) -> tuple[str, bool]:
    rows, met = [], True
    for knows_context in (True, False):
        runs = [shares_of_best(seed, knows_context) for seed in range(seeds)]
        parts = (slice(1, 2), slice(3, None, 2), slice(2, None, 2))
        means = [fmean(share for run in runs for share in run[part]) for part in parts]
        met &= not knows_context or min(means[1:]) >= MIN_SHARE
        rows.append(("Yes" if knows_context else "No", *(f"{mean:.2f}" for mean in means)))
    head = ("`auto` sees the context", "The first long run", "Later long runs", "Later short runs")
    return table(head, rows), met
