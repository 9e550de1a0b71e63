"""Two fuzzy decision trees, which share `grower` and differ in what chooses a split.

`split_criteria` has the fuzzy-rough dependency of `rough_tree` and the entropy of `pythagorean_tree`. `estimator`
converts either tree's leaves to rules.
"""
