_target_: fuzzy_core.ChiClassifier
