"""The model catalogue that Codex reads from its provider's `model_catalog_url`.

Codex offers its `apply_patch` tool only to a model that it finds in a catalogue.
"""

from typing import Any

from app.api.openai.models import Model, list_models
from app.api.routing import CallerDep, PoolDep, json_router

router = json_router(tags=["Agents"])

# An entry must bring its own instructions. These are short, since each conversation prefills them.
_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project through tools, until the task is done.

- Read the relevant code before you change it, and follow its style and any AGENTS.md file.
- Use exec_command to search, read and run things. Keep its output short.
- Use apply_patch to create, change or delete files. Make the smallest change that does the task.
- Never discard changes that you did not make, and do not commit unless the user asks.
- Check your work, with the project's tests if it has any.
- End with a short account of what you changed and of what you could not check.

In a patch, paths are relative. A line starts with "-" to remove it, "+" to add it, or a space if
it stays. Include a few lines that stay, copied exactly, so that the place can be found:

*** Begin Patch
*** Update File: src/area.py
@@
 def area(width, height):
-    return width + height
+    return width * height
*** Add File: notes.txt
+The first line.
*** End Patch
"""
# Codex cuts a tool's output at this many tokens, or at this share of a context that is small.
_OUTPUT_TOKENS = 10_000
_OUTPUT_SHARE = 8


@router.get("/codex/models")
async def list_codex_models(pool: PoolDep, caller: CallerDep) -> dict[str, Any]:
    """Describes the models in the form that Codex reads. This never loads a model."""
    listed = await list_models(pool, caller)
    models = (m for m in listed["data"] if m["task"] in (None, "generate"))
    return {"models": [_entry(model, place) for place, model in enumerate(models)]}


def _entry(model: Model, place: int) -> dict[str, Any]:
    context = model["max_model_len"]
    output = min(context // _OUTPUT_SHARE, _OUTPUT_TOKENS) if context else _OUTPUT_TOKENS
    return {
        "slug": model["id"],
        "display_name": model["id"],
        "priority": place,
        "visibility": "list",
        "supported_in_api": True,
        "base_instructions": _INSTRUCTIONS,
        "context_window": context,
        "truncation_policy": {"mode": "tokens", "limit": output},
        # A model that has never loaded may turn out to see.
        "input_modalities": ["text"] if model["vision"] is False else ["text", "image"],
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "supported_reasoning_levels": [],
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }
