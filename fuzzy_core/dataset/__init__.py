"""Turn typed rows on shards into the columns, samples and bins that learners use."""
