"""Stand-in data, experiment suites, tables, plots and timings."""
