"""All that a saved file says about its agent, weights aside."""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from ddqn.agent.custom_network import OwnNetwork
from ddqn.agent.networks import Ensemble
from ddqn.envs.names import EnvFunction, Source, resolve
from ddqn.errors import UserError, command_line, ddqn_command
from ddqn.settings import Settings
from ddqn.spaces import Spaces
from ddqn.storage import upgrade


class Blueprint(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    env: str
    env_is_function: bool
    game: str | None
    own_network: bool
    spaces: Spaces
    settings: Settings
    provenance: dict[str, str] = {}  # see `identity`
    eval_env: str | None = None  # where the best model is picked, if not on `env`
    eval_env_is_function: bool = False

    @field_validator("settings", mode="before")
    @classmethod
    def _upgraded(cls, settings: Any) -> Any:
        return upgrade.settings(settings) if isinstance(settings, dict) else settings

    @field_validator("spaces")
    @classmethod
    def _consistent(cls, spaces: Spaces) -> Spaces:
        for part in spaces.parts:
            size = 1 if part.kind == "image" else part.size
            numbers = part.offset + part.scale
            if (
                {len(part.offset), len(part.scale)} - {1, size}
                or len(part.counts) != size * (part.kind == "categories")
                or not all(map(math.isfinite, numbers))
            ):
                raise ValueError(f"the scaling of {part.name} does not fit its shape {part.shape}")
        return spaces

    def source(self, env: str | EnvFunction | Source | None) -> Source:
        """The env that the user gives, or else the saved one. A file never chooses an import."""
        return _saved("env", self.env, self.env_is_function) if env is None else resolve(env)

    def eval_source(self, eval_env: str | EnvFunction | None) -> Source | None:
        """Likewise. A run keeps it, or its scores could not be compared with the best so far."""
        if eval_env is None:
            name = self.eval_env
            return _saved("eval_env", name, self.eval_env_is_function) if name else None
        source = resolve(eval_env)
        if not self.eval_env or _is_other(source, self.eval_env, self.eval_env_is_function):
            raise UserError(
                f"This run picks its best model on {self.eval_env or self.env}, not on a new "
                f"eval_env. To score it on {source.name}, give that to evaluate as its env."
            )
        return source

    def evaluated_on(self, source: Source | None) -> Blueprint:
        if source is None:
            return self
        names = {"eval_env": source.name, "eval_env_is_function": source.is_function}
        return self.model_copy(update=names)

    def resumed_on(self, source: Source, settings: Settings) -> Blueprint:
        """A run keeps its env, but the module that holds the env may be named anew."""
        if source.game != self.game or _is_other(source, self.env, self.env_is_function):
            raise UserError(
                f"This run is on {self.env}, not {source.name}. To take its weights to another "
                "env, start a new run with --init-from."
            )
        named = {"env": source.name, "env_is_function": source.is_function}
        return self.model_copy(
            update={"settings": settings, **(named if ":" in source.name else {})}
        )

    def check_fits(self, spaces: Spaces, name: str) -> None:
        if spaces.outline() != self.spaces.outline():
            raise UserError(
                f"{name} does not fit this agent. It has: {spaces.outline()}. The agent was "
                f"trained on: {self.spaces.outline()}."
            )

    def network(self, own: OwnNetwork | None) -> Ensemble:
        if self.own_network and own is None:
            raise UserError(
                "This agent's network is the user's own, and code is never saved. In Python, "
                "give it again with network=..."
            )
        if own is not None and not self.own_network:
            raise UserError("This agent has a built-in network. Leave network=... out.")
        return Ensemble(self.spaces, self.settings, own)

    def command(self, verb: str, path: Path) -> str:
        """What to type to resume, evaluate or record this agent."""
        own, other = (self.env, self.env_is_function), (self.eval_env, self.eval_env_is_function)
        envs = {"env": other if verb == "evaluate" and self.eval_env else own}
        envs |= {"eval_env": other} if verb == "resume" else {}
        given = {  # what the file does not hold, or must not choose
            key: (name, is_function and ":" not in name)
            for key, (name, is_function) in envs.items()
            if name and (is_function or ":" in name or (key == "env" and name != self.env))
        }
        code = ["network=..."] * self.own_network
        code += ["objective=..."] * (verb == "resume" and "objective" in self.provenance)
        if not code and not any(is_code for _, is_code in given.values()):
            flags = (word for key, (name, _) in given.items() for word in (_flag(key), name))
            return ddqn_command(verb, str(path), *flags)
        keywords = (
            f"{key}={(name if name.isidentifier() else '...') if is_code else repr(name)}"
            for key, (name, is_code) in given.items()
        )
        return f"ddqn.{verb}({', '.join([repr(str(path)), *keywords, *code])})"


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _saved(keyword: str, name: str, is_function: bool) -> Source:
    if ":" in name:
        raise UserError(
            f"This agent's {keyword} is {name}, and ddqn never imports a module because a file "
            f"names it. If you trust that module, add {_flag(keyword)} {command_line(name)}"
        )
    if is_function:
        raise UserError(
            f"This agent's {keyword} came from the Python function {name}. Give it again: "
            f"{keyword}=... in Python, or {_flag(keyword)} module:function."
        )
    try:
        return resolve(name)
    except UserError as error:
        raise UserError(f"{error} Name its module with {_flag(keyword)} module:{name}") from None


def _is_other(source: Source, name: str, is_function: bool) -> bool:
    """Only ids can tell: a function may have been renamed, or stand for an id."""
    same_id = source.name.rpartition(":")[2] == name.rpartition(":")[2]
    return not (is_function or source.is_function or same_id)
