# @package _global_
# Ho et al. (2012) as published: binary coding, and 37,500 + 125,000 individuals a fit.
# The paper limits the rules for each data set, from 5 to 34: set learner.max_rules.
defaults:
  - override /learner: opha_sgerd

learner:
  criterion: learned_subspace # Equation 3.4
  scaling: minmax
  partition: k1
  favour_rare_classes: false
  word_score: accuracy
  coding: binary
  max_conditions: 3
  max_word_length: 3
  rules_per_class: 20
  search_rows: all
  population: 250
  generations: 150
  selection_population: 250
  selection_generations: 500
  rule_penalty: 0.001
  length_penalty: 0.009
