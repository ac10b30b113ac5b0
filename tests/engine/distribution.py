from collections import Counter

from scipy.stats import chi2_contingency

FALSE_ALARM = 1e-4


def p_value(ours, theirs):
    """The least of a chi-square test on each position but the first, with rare tokens pooled."""
    values = []
    for position in range(1, len(ours[0])):
        sides = [Counter(tokens[position] for tokens in side) for side in (ours, theirs)]
        common = [token for token, count in (sides[0] + sides[1]).items() if count >= 10]
        table = [[side[token] for side in sides] for token in common]
        rare = [side.total() - sum(side[token] for token in common) for side in sides]
        values.append(chi2_contingency([*table, rare] if any(rare) else table).pvalue)
    return min(values)
