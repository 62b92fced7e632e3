"""Decides which models are loaded and where, and lends them to requests.

`pool` is the way in. A request holds a model through a `lease`, and an operator acts through
`operations`. `entry` is each model's state machine, helped by `demand`, `files` and `failures`.
`loader` makes room for a model and starts its worker, and `residents` tells it what would fit.
Below them, `workers` runs the processes, `planning` gathers figures from `hardware`, and
`placement` decides from those figures.
"""
