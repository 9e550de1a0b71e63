# @package _global_
# The method of Du et al. (2020) with the swarm and the budgets of Pham et al. (2019): 750,000 evaluations a fit.
defaults:
  - override /learner: ifrg

learner:
  optimiser: swarm
  scaling: minmax
  fitness: accuracy
  population: 600
  generations: 250
  search_rows: all
  search_conditions: 1
  pool_rules_per_class: 300
  max_conditions: 3
  selection_population: 600
  selection_generations: 1000
