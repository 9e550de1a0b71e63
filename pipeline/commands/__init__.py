"""One module per command, discovered by file name.

A module's docstring is its help text, `Settings` is its schema, and `main(arguments)` runs it.
"""
