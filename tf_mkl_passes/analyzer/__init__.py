"""Finds the subgraphs that recur in a graph. Private."""
