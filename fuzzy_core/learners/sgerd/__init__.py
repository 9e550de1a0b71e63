"""SGERD, a steady-state genetic algorithm that breeds longer rules from the best short ones.

`breeding` is the algorithm. `estimator` runs it on fixed triangles (Mansoori et al. 2008), and on tuned
hedge-algebra words (Ho et al. 2012).
"""
