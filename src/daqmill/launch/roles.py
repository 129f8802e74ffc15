"""Which services a configuration needs, by the names that `daqmill serve` takes."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace

from daqmill.components.model.stage import ROLES
from daqmill.components.plan import Plan
from daqmill.config.schema import Config
from daqmill.engine.service import Service
from daqmill.errors import ConfigError, suggest
from daqmill.services import atp, controller, seb, tap, worker
from daqmill.services.context import ServiceContext

# Each mapper loads the user's components again, which takes memory.
_MOST_MAPPERS_BY_DEFAULT = 4
# The unfolder, the mapper and the folder are all plain workers.
_SERVICES: dict[str, Callable[[ServiceContext], Service]] = {
    "controller": controller.create,
    "seb": seb.create,
    "atp": atp.create,
    "tap": tap.create,
}


def of_pool(pool: str) -> str:
    """The role of a pool's workers. Those of a pool that the user has named are mappers."""
    return pool if pool in ROLES else f"mapper:{pool}"


def needed(config: Config, plan: Plan) -> list[str]:
    """One role for each service, such as `seb:left`, `atp`, `atp` and `mapper:gpu`."""
    roles = ["controller", *(f"seb:{name}" for name in config.sources)]
    mappers = min(os.cpu_count() or 1, _MOST_MAPPERS_BY_DEFAULT)
    for pool in dict.fromkeys(stage.pool for stage in plan.stages):
        count = config.replicas.get(pool, mappers if pool == "mapper" else 1)
        roles += [of_pool(pool)] * count
    return [*roles, "tap", *(f"tap:{name}" for name in config.writers)]


def expand(names: list[str], config: Config, plan: Plan, spares: bool = False) -> list[str]:
    """Check `names`. `seb` stands for the SEBs of all sources, and `all` for every service.

    With `spares`, workers that no stage needs are allowed: a chart cannot tell which those are.
    """
    known, roles = needed(config, plan), []
    groups = {"all": known, "seb": [role for role in known if role.startswith("seb:")]}
    if spares:
        pools = [factory.pool for factory in config.factories.values()]
        pools += [stop.pool for stop in config.stages or ()]
        known = [*known, "unfolder", "mapper", "folder", *(f"mapper:{p}" for p in pools if p)]
    for name in names:
        if name not in known and name not in groups:
            choices = suggest(name, {*known, *groups})
            raise ConfigError(f"this configuration has no role {name!r}; {choices}")
        roles += groups.get(name, [name])
    return roles


def may_run_components(names: list[str], config: Config) -> bool:
    """Whether these roles may need a sandbox. This is decided without importing a component."""
    tables = config.factories, config.triggers, config.unfolders, config.folders, config.processors
    return any(tables) and any(name.partition(":")[0] in ("all", *ROLES) for name in names)


def create(role: str, shared: ServiceContext) -> Service:
    """The service of a role. `shared` is what all the services of this process have in common."""
    kind, _, name = role.partition(":")
    context = replace(shared, name=name or kind, replica=secrets.token_hex(4))
    return _SERVICES.get(kind, worker.create)(context)
