_target_: fuzzy_core.SGERDClassifier
