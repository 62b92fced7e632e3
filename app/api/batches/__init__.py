"""OpenAI's Files and Batch APIs.

`runner` decides which batches this server runs, and `run` takes one from its `input_file` to its
`results`. `sender` passes each line, through `dispatch`, to the route that serves it over HTTP.
"""
