"""Reference implementations of SGERD and CHI-BD, one rule at a time."""

import numpy as np


def compute_fitness(firing, labels, weights, criterion, threshold):
    """Return a rule's class and its fitness by equations 3.1 to 3.4 of Ho et al. (2012)."""
    label = int(np.bincount(labels, firing * weights).argmax())
    in_class = labels == label
    positive, negative = firing[in_class] @ weights[in_class], firing[~in_class] @ weights[~in_class]
    eta = weights[in_class & (firing > threshold)].sum()
    return label, {
        "product": positive**2 / (positive + negative),
        "difference": positive - negative,
        "subspace": positive - negative + eta * (1 - threshold),
    }[criterion]


def breed_rules(column, evaluate_rule, classes, rules_per_class, max_conditions, seed):
    """Return the final main population as (terms, class, fitness). `evaluate_rule` returns the last two, or None."""

    def rank_rules(pool, label):
        return sorted((rule for rule in pool if rule[1] == label), key=lambda rule: -rule[2])

    singles = [((term,), *result) for term in range(len(column)) if (result := evaluate_rule((term,)))]
    main = [rank_rules(singles, label)[:rules_per_class] for label in range(classes)]
    auxiliary = [rank_rules(singles, label)[rules_per_class : 2 * rules_per_class] for label in range(classes)]
    for generation in range(1, column[-1] + 1):
        draws = np.random.default_rng([seed, generation]).random((3, classes, rules_per_class))
        pool = [rule for class_rules in main for rule in class_rules]
        for label, class_rules in enumerate(main):
            for rank, parent in enumerate(class_rules):
                first, second, third = draws[:, label, rank]
                mate = class_rules[int(first * len(class_rules))]
                if mate is parent and auxiliary[label]:
                    mate = auxiliary[label][int(second * len(auxiliary[label]))]
                added = column[mate[0][int(third * len(mate[0]))]]
                if len(parent[0]) == max_conditions or added in column[list(parent[0])]:
                    continue
                for term in np.flatnonzero(column == added).tolist():
                    terms = tuple(sorted((*parent[0], term)))
                    result = evaluate_rule(terms)
                    if result and result[1] > parent[2] and (terms, *result) not in pool:
                        pool.append((terms, *result))
        previous, main = main, [rank_rules(pool, label)[:rules_per_class] for label in range(classes)]
        if main == previous:
            break
    return [rule for class_rules in main for rule in class_rules]


def generate_chi_rules(degrees, labels, costs):
    """Return {cell: (class, penalized certainty factor)}, from `degrees` by [row, column, word]."""
    cells = degrees.shape[2] - 1 - degrees[..., ::-1].argmax(axis=2)
    rules = {}
    for cell in np.unique(cells, axis=0):
        firing = degrees[:, np.arange(len(cell)), cell].prod(axis=1)
        sums = np.bincount(labels, firing * costs[labels])
        label = max(np.unique(labels[(cells == cell).all(axis=1)]), key=sums.__getitem__)
        weight = (sums[label] - (sums.sum() - sums[label])) / sums.sum()
        if weight > 0:
            rules[tuple(cell.tolist())] = (label, weight)
    return rules
