"""Decides which models are loaded and where, and lends them to requests.

`pool` is the way in, and a request holds a model through a `lease`. `entry` is each model's state
machine, helped by `watch`, `idle`, `grace` and `failures`, and `loader` makes room for a model and
starts its worker. Below them, `workers` runs the processes, `planning` gathers figures from
`hardware`, and `placement` decides from those figures.
"""
