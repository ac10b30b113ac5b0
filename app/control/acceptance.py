"""How many tokens a step gives at each K, on the text that is being served now."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat, zip_longest

# How fast evidence fades in a step. At K=0 the text goes unseen, and it fades faster: most of all
# at the first position, which is where a change will show.
_FADE = 1e-4
_FADE_UNSEEN = 1e-2
# In drafts: what old evidence is still worth, and what a position borrows from the one before.
_MIN_WEIGHT = 3
_BORROWED = 4
_CHANGE_SIGMAS = 3.5
_TOGETHER = 6


class Acceptance:
    """Each position has the chance that its token is accepted, given that those before it were.

    A draft that was asked for and not made counts as rejected, as n-gram's often are.
    """

    def __init__(self, positions: int) -> None:
        self._rates = [0.7] * positions
        self._weights = [0.0] * positions
        self._weights[0] = _MIN_WEIGHT
        self._offered = [1.0] * positions
        self._excess = self._excess_variance = 0.0
        self.unseen_steps = self._asked = 0
        self._waiting: list[tuple[int, Sequence[int], Sequence[int]]] = []
        self.rates: list[float] = []
        # By K, for one request: the tokens that a step gives, and the draft tokens it verifies.
        self.tokens: list[float] = []
        self.widths: list[float] = []
        self._sum_up()

    def observe(
        self, asked: int, requests: int, verified: Sequence[int], accepted: Sequence[int]
    ) -> None:
        if not asked:
            if self._waiting:
                self._take_in(0)
            self.unseen_steps += 1
            return
        unseen, self.unseen_steps = _FADE_UNSEEN * max(0, self.unseen_steps - 8), 0
        changed = self._has_changed(requests, accepted[0] if accepted else 0)
        if self._waiting and (changed or unseen or asked != self._asked):
            self._take_in(0)
        self._asked = asked
        self._waiting.append((requests, verified, accepted))
        # With much evidence, one step changes little, so several are taken in together.
        if changed or unseen or len(self._waiting) >= min(_TOGETHER, self._weights[0] / 16):
            self._take_in(unseen, changed)

    def observe_guesses(self, guesses: Sequence[bool]) -> None:
        """Learn what drafts of the greatest length would have made of these tokens."""
        positions = len(self._rates)
        start = drafts = 0
        accepted = [0] * positions
        while start < len(guesses):
            run = 0
            while run < positions and start + run < len(guesses) and guesses[start + run]:
                accepted[run] += 1
                run += 1
            start, drafts = start + run + 1, drafts + 1
        self.observe(positions, drafts, [drafts] * positions, accepted)

    @property
    def of_drafts(self) -> float:
        """The share of the drafts that were made whose first token was accepted."""
        return min(1, self.rates[0] / max(self.widths[1], 0.01))

    def variance(self, one: int, other: int) -> float:
        """Of the logarithm of the ratio between the tokens that two values of K give."""
        fewer, more = sorted((self.tokens[one], self.tokens[other]))
        total = 0.0
        for before, rate, weight in zip(self.tokens, self.rates, self._weights, strict=False):
            if before >= more:
                break
            shares = (before / fewer if before < fewer else 1) - before / more
            odds = (1.02 - rate) / (rate if rate > 0.05 else 0.05)
            total += shares * shares * odds / (weight + _BORROWED)
        return total

    def _has_changed(self, requests: int, passed: int) -> bool:
        """Whether the last ten or so steps are too far from the long-run rate to be chance."""
        rate = self._rates[0]
        self._excess = 0.9 * self._excess + passed - rate * requests
        self._excess_variance = 0.81 * self._excess_variance + requests * (rate * (1 - rate) + 0.04)
        if self._excess**2 < _CHANGE_SIGMAS**2 * self._excess_variance:
            return False
        self._excess = 0
        return True

    def _take_in(self, unseen: float, changed: bool = False) -> None:
        fade = 1 / _MIN_WEIGHT if changed else _FADE * len(self._waiting) + unseen / 20
        weights = self._weights = [weight / (1 + weight * fade) for weight in self._weights]
        weights[0] = max(weights[0] / (1 + weights[0] * unseen), _MIN_WEIGHT)

        sizes, verified, accepted = zip(*self._waiting, strict=True)
        self._waiting.clear()
        rates, offered, requests = self._rates, self._offered, sum(sizes)
        reached, pace = requests, requests / (requests + 16)
        counts = zip(range(self._asked), _totals(verified), _totals(accepted), strict=False)
        for position, made, passed in counts:
            offered[position] += (made / requests - offered[position]) * pace
            if reached:
                weights[position] += reached
                rates[position] += (passed - rates[position] * reached) / weights[position]
                reached = passed
        self._sum_up()

    def _sum_up(self) -> None:
        rates, tokens, widths = [], [1.0], [0.0]
        rate, survival, share = self._rates[0], 1.0, 1.0
        for own, weight, offered in zip(self._rates, self._weights, self._offered, strict=True):
            rate = (own * weight + rate * _BORROWED) / (weight + _BORROWED)
            survival *= rate
            if offered < share:
                share = offered
            rates.append(rate)
            tokens.append(tokens[-1] + survival)
            widths.append(widths[-1] + share)
            if len(rates) == 1:  # The next position is reached only where a draft was made.
                rate = min(1, rate / max(share, 0.01))
        self.rates, self.tokens, self.widths = rates, tokens, widths


def _totals(steps: Sequence[Sequence[int]]) -> Iterator[int]:
    """By position, and then zeros."""
    return chain(map(sum, zip_longest(*steps, fillvalue=0)), repeat(0))
