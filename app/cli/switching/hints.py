"""Says what to use in place of another server's flags."""

import os
from difflib import get_close_matches
from typing import Any

import typer
from typer.core import TyperCommand

from app.cli.switching.rules import FLAG, UNKNOWN, Rule, find, read_flags, whose_flags
from app.core.errors import ConfigError

_PROGRAMS = {"llama_server": "llama-server", "python_server": "python -m llama_cpp.server"}


class HintingCommand(TyperCommand):
    """Looks before the parser does, which would read -ngl as -n, and -ctk as the config file tk."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        server, foreign = whose_flags(args), {}
        for position, word in enumerate(args):
            flag, value = word.partition("=")[0], "".join(args[position + 1 : position + 2])
            # Only -c means something else there. And an own flag's value may look like a flag.
            is_size = flag == "-c" and value.isdigit() and not os.path.exists(value)  # noqa: PTH110
            is_own = flag in own or (position and args[position - 1] == "--api-key")
            # The parser suggests the right spelling of a mistyped flag.
            is_mistyped = get_close_matches(flag, own, cutoff=0.85)
            if is_size or (FLAG.fullmatch(word) and not is_own and not is_mistyped):
                rule = find(server, flag)[0]
                rule = next(read_flags(server, [flag])).rule if rule.means else rule
                if rule is not UNKNOWN:
                    foreign[flag] = _advice(rule)
        if foreign and not ctx.resilient_parsing:
            program = _PROGRAMS[server]
            lines = "".join(f"  {flag}: {advice}\n" for flag, advice in foreign.items())
            raise ConfigError(
                f"`corral {self.name}` does not take the flags of {program}.\n{lines}"
                "To carry a whole command over, with its own flags in place of FLAGS:\n"
                f"  corral import -- {program} FLAGS > corral.toml\n"
                f"  corral {self.name} --config corral.toml"
            )
        if variables := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
            advice = "`corral import -- llama-server` turns these variables into a config"
            typer.echo(f"warning: Corral ignores {', '.join(variables)}. {advice}.", err=True)
        return super().parse_args(ctx, args)


def _advice(rule: Rule) -> str:
    if rule.hint:
        return rule.hint
    if rule.why:
        return f"Leave it out. {rule.why}"
    is_global = rule.key.startswith(("server.", "pool.", "hub."))
    return f"Set {'' if is_global else 'models.NAME.'}{rule.key} in a config file."
