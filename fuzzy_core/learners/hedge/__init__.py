"""The default learner: a scorecard in hedge-algebra words.

For each output k (the log-odds of a class, or a number), a row x scores

    raw_k(x) = b_k + sum over features f of  w_kf * product over f's terms t of degree_t(x)

where a feature is a part of one column's main effect, a part of a table on two columns, or an interaction rule.
Training minimizes

    J = sum over rows i of  v_i * loss(y_i, raw(x_i))  +  1/2 * w' R w  +  1/2 * (thresholds of the features in use)

over the words, the features and the weights, within `max_lines`. The row weights v average 1, R is a ridge, and a
feature's threshold is what noise could gain by it. `fit` has the stages from top to bottom.
"""
