"""Parsing of numbers, dates, times and categories from text."""
