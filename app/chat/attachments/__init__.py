"""Images and files in messages: fetching, decoding and limits."""
