"""Fuzzy sets: hedge algebras, partitions, membership functions and the parsing of conditions."""
