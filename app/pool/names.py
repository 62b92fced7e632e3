"""Resolves the model name in a request to a configured model."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass

from app.config.model import ModelSettings
from app.core.errors import ForbiddenError, InvalidRequestError, ModelNotFoundError
from app.core.loading import Task
from app.hub.sources import parse_hub

_LISTED_NAMES = 20
_QUOTED_CHARACTERS = 100


@dataclass(frozen=True, slots=True)
class Target:
    """What a name refers to: a configured model, and the adapter that the name selects."""

    id: str
    adapter: str | None
    settings: ModelSettings


def selectable_adapters(settings: ModelSettings) -> tuple[str, ...]:
    return tuple(name for name, adapter in settings.adapters.items() if not adapter.fixed)


class Names:
    """Every name that a request may use: ids, aliases, and either with `:ADAPTER`."""

    def __init__(
        self,
        models: Mapping[str, ModelSettings],
        default: str | None,
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        """`spellings` has ids by the Hub sources that also name them, in lower case."""
        self._spellings = spellings or {}
        # An id always wins over an alias or an adapter's name that is spelt the same.
        self._targets = {model: Target(model, None, models[model]) for model in models}
        self._by_preference = list(self._targets.values())
        for model, settings in models.items():
            for name in (model, *settings.aliases):
                self._targets.setdefault(name, self._targets[model])
                for adapter in selectable_adapters(settings):
                    self._targets.setdefault(f"{name}:{adapter}", Target(model, adapter, settings))
        # The names that these were picked from, if `only` picked them.
        self._whole: Names | None = None
        # The default may have been in a served folder, and have gone from it.
        self.default_id: str | None = None
        if default and default in self._targets:
            self.default_id = self.find(default).id
            self._by_preference.insert(0, self.find(default))

    def only(self, allowed: Collection[str] | None) -> "Names":
        """As a key with this list of models sees them. Any name of a target allows all of them."""
        if allowed is None:
            return self
        kept = {}
        for name in allowed:
            if target := self._look_up(name):
                kept[target.id, target.adapter] = target
        view = copy(self)
        view._targets = {n: t for n, t in self._targets.items() if (t.id, t.adapter) in kept}
        preferred = [kept.pop(at) for t in self._by_preference if (at := (t.id, t.adapter)) in kept]
        view._by_preference = [*preferred, *kept.values()]
        view.default_id = self.default_id if self.default_id in view.by_preference() else None
        view._whole = self
        return view

    def __contains__(self, name: str) -> bool:
        return name in self._targets

    def all(self) -> list[str]:
        return list(self._targets)

    def find(self, name: str) -> Target:
        quoted = repr(name[:_QUOTED_CHARACTERS])
        if not (target := (self._whole or self)._look_up(name)):
            raise self._not_found(f"The model {quoted} does not exist.")
        if self._whole and target not in self._by_preference:
            raise ForbiddenError(
                f"This API key may not use the model {quoted}. "
                f"Its models are: {_listed(self.all()) or 'none'}.",
                param="model",
                code="model_not_allowed",
            )
        return target

    def _look_up(self, name: str) -> Target | None:
        # As in Ollama, a name with no tag means the latest, and hf.co/ marks a Hub repository.
        untagged = name.removesuffix(":latest")
        for spelling in (name, f"{name}:latest", untagged, untagged.removeprefix("hf.co/")):
            if target := self._targets.get(spelling):
                return target
        if (source := parse_hub(untagged)) and (model := self._spellings.get(str(source).lower())):
            return self._targets[model]
        return None

    def by_preference(self) -> list[str]:
        return [target.id for target in self._by_preference]

    def default(self, task: Task, known: Mapping[str, Task]) -> Target:
        """The default model, else the first that can do the task, as far as that is known.

        Vectors and scores are stored and compared, so their model is never picked from several.
        """
        unknown = [target for target in self._by_preference if target.id not in known]
        if task == "generate":
            able = [target for target in self._by_preference if known.get(target.id, task) == task]
        else:
            # The preferred model is usually a chat model, so it is the last unknown to be tried.
            able = [target for target in self._by_preference if known.get(target.id) == task]
            self._require_one(task, [target.id for target in able], known)
            able += sorted(unknown, key=lambda target: target.id == self._by_preference[0].id)
        if not able:
            raise self._not_found(f"No model was named, and none is configured to {task}.")
        return able[0]

    def _require_one(self, task: Task, able: list[str], known: Mapping[str, Task]) -> None:
        if self.default_id in able:
            return
        # A default whose files are not here yet may turn out to be able, and would then take over.
        if able and self.default_id and self.default_id not in known:
            able = [self.default_id, *able]
        if len(able) > 1:
            raise InvalidRequestError(
                f"No model was named, and several could {task}: {_listed(able)}. "
                "Name one in 'model', or make it pool.default_model.",
                param="model",
            )

    def _not_found(self, problem: str) -> ModelNotFoundError:
        listed = _listed(self.all()) or "none"
        return ModelNotFoundError(f"{problem} Available models: {listed}.", param="model")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED_NAMES]) + (", ..." if names[_LISTED_NAMES:] else "")
