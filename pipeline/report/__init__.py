"""report.html: one offline page that explains a trained model to people who do not code."""
