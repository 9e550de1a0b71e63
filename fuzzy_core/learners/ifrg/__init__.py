"""Du et al. (2020): tune hedge-algebra words for the IFRG rule generator, then select among its rules.

`estimator` has the two searches, and `evaluation` scores a generation of words on the shards. The generator is
`fuzzy_core.learners.common.ifrg_generator`, since `hedge` uses it too.
"""
