_target_: fuzzy_core.IFRGClassifier
