import pytest

from tests.chat.support import STRICT
from tests.e2e.server import serve

BOS_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="package")
def odd_server(tmp_path_factory):
    """Tiny models that the shared server lacks."""
    from tests.fakes.tiny_models import write_tiny_model

    folder = tmp_path_factory.mktemp("odd")
    coder = write_tiny_model(folder / "coder.gguf", add_bos=True, infill=True)
    models = {
        "coder": {"source": coder, "context": 64, "chat_template": BOS_TEMPLATE},
        "strict": {"source": coder, "context": 64, "chat_template": STRICT},
        "wide": {
            "source": write_tiny_model(folder / "wide.gguf", context=32768),
            "max_sequences": 2,
        },
        "native": {
            "source": write_tiny_model(folder / "bert.gguf", "bert"),
            "native_token_ids": True,
        },
        "unpooled": write_tiny_model(folder / "unpooled.gguf", "bert_no_pooling"),
    }
    with serve(models) as server:
        yield server
