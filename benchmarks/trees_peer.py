"""Fit the `fuzzytree` package on saved arrays. It runs in an environment of its own, so it imports nothing of ours."""

import sys
import time

import numpy as np
from fuzzytree import FuzzyDecisionTreeClassifier

if __name__ == "__main__":
    arrays, tree = np.load(sys.argv[1]), FuzzyDecisionTreeClassifier(max_depth=int(sys.argv[2]))
    X, y = arrays["X"], arrays["y"]
    started = time.perf_counter()
    tree.fit(X, y)
    print(time.perf_counter() - started, tree.score(arrays["new_X"], arrays["new_y"]))
