"""The commands behind docs/results.md, and the sweep."""
