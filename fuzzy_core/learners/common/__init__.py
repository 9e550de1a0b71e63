"""Algorithms and types that several learners share."""
