"""What every forked server would otherwise have to import and build for itself."""

import gc

from tests.memos import remember_reply_schemas

gc.disable()
remember_reply_schemas()

import tests.fakes.server  # noqa: E402, F401

gc.freeze()
gc.enable()
