"""Yao et al.: one rule a class, from its neighbourhood lower approximation, and a Mahalanobis decision.

`approximations` computes each class's approximation, and `estimator` chooses the hyperparameters.
"""
