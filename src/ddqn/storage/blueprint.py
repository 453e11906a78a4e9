"""All that a saved file says about its agent, weights aside."""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from ddqn.agent.networks import Ensemble, OwnNetwork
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

    def source(self, env: str | EnvFunction | None) -> Source:
        """The env that the user gives, or else the saved one. A file never chooses an import."""
        if env is not None:
            return resolve(env)
        if self.env_is_function:
            raise UserError(
                f"This agent's env came from the Python function {self.env}. Give it again: "
                "env=... in Python, or --env module:Id-v0."
            )
        if ":" in self.env:
            raise UserError(
                f"This agent's env is {self.env}, and ddqn never imports a module because a "
                f"file names it. If you trust that module, add --env {command_line(self.env)}"
            )
        try:
            return resolve(self.env)
        except UserError as error:
            raise UserError(f"{error} Name its module with --env module:{self.env}") from None

    def resumed_on(self, source: Source, settings: Settings) -> Blueprint:
        """A run keeps its env, but the module that holds the env may be named anew."""
        are_ids = not (self.env_is_function or source.is_function)
        same_id = source.name.rpartition(":")[2] == self.env.rpartition(":")[2]
        if source.game != self.game or (are_ids and not same_id):
            raise UserError(
                f"This run is on {self.env}, not {source.name}. To take its weights to another "
                "env, start a new run with --init-from."
            )
        module = {"env": source.name, "env_is_function": False} if ":" in source.name else {}
        return self.model_copy(update={"settings": settings, **module})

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
        needs_objective = verb == "resume" and "objective" in self.provenance
        if not (self.env_is_function or self.own_network or needs_objective):
            return ddqn_command(verb, str(path), *["--env", self.env] * (":" in self.env))
        arguments = [repr(str(path))]
        if self.env_is_function:
            arguments.append(f"env={self.env if self.env.isidentifier() else '...'}")
        elif ":" in self.env:
            arguments.append(f"env={self.env!r}")
        if self.own_network:
            arguments.append("network=...")
        if needs_objective:
            arguments.append("objective=...")
        return f"ddqn.{verb}({', '.join(arguments)})"
