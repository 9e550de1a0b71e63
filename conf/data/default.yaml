# With no path, `train` and `evaluate` use the breast cancer table that scikit-learn ships.
path: null
