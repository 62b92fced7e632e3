"""A folder that builds, tests and benchmarks Corral on a host with no network.

`pack` writes it. `run` is its `./run`, and works through `steps`.
"""
