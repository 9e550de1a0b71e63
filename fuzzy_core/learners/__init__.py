"""One module or package for each family of learners, and `common` for what they share."""
