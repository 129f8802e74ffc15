"""Which services a configuration needs, by the names that `daqmill serve` takes."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from daqmill.components.model.stage import ROLES
from daqmill.components.plan import Plan
from daqmill.config.schema import Config
from daqmill.disk.linux import usable_cores
from daqmill.engine.service import Service
from daqmill.errors import ConfigError, suggest
from daqmill.modules.placement import modules_without_ports
from daqmill.services import atp, controller, device, seb, tap, worker
from daqmill.services.context import ServiceContext

# With a broker each mapper is a process, also where no user code gains by that.
_MOST_MAPPERS_BY_DEFAULT = 4
# The unfolder, the mapper and the folder are all plain workers.
_SERVICES: dict[str, Callable[[ServiceContext], Service]] = {
    "controller": controller.create,
    "seb": seb.create,
    "device": device.create,
    "atp": atp.create,
    "tap": tap.create,
}


def of_pool(pool: str) -> str:
    """The role of a pool's workers. Those of a pool that the user has named are mappers."""
    return pool if pool in ROLES else f"mapper:{pool}"


def needed(config: Config, plan: Plan, defaults: Mapping[str, int] | None = None) -> list[str]:
    """One role for each service, such as `seb:left`, `atp`, `atp` and `mapper:gpu`.

    `defaults` has the sizes of the pools for which `replicas` gives none. Others get one worker.
    """
    roles = ["controller", *(f"seb:{name}" for name in config.sources)]
    roles += [f"device:{name}" for name in modules_without_ports(config)]
    defaults = defaults or {"mapper": min(usable_cores(), _MOST_MAPPERS_BY_DEFAULT)}
    for pool in dict.fromkeys(stage.pool for stage in plan.stages):
        count = config.replicas.get(pool, defaults.get(pool, 1))
        roles += [of_pool(pool)] * count
    return [*roles, "tap", *(f"tap:{name}" for name in config.writers)]


def expand(names: list[str], config: Config, plan: Plan, spares: bool = False) -> list[str]:
    """Check `names`. `seb` stands for the SEBs of all sources, and `all` for every service.

    `device` stands for the services of all modules without ports.
    With `spares`, workers that no stage needs are allowed: a chart cannot tell which those are.
    """
    known, roles = needed(config, plan), []
    groups = {"all": known, "seb": [role for role in known if role.startswith("seb:")]}
    if devices := [role for role in known if role.startswith("device:")]:
        groups["device"] = devices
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


def new_process_name() -> str:
    """A name that tells the workers of one process from those of every other."""
    return secrets.token_hex(4)


def replica_names(roles: list[str], process_name: str) -> list[str]:
    """A name for each role. The first workers of all the pools in a process have the same one."""
    earlier, names = Counter[str](), []
    for role in roles:
        names.append(f"{process_name}{earlier[role] or ''}")
        earlier[role] += 1
    return names


def addresses(roles: list[str], process_name: str) -> list[str]:
    """The addresses that the services of a process will have."""
    return [
        role.replace(":", ".")
        if role.partition(":")[0] not in ROLES
        else f"{role.rpartition(':')[2]}.{replica}"
        for role, replica in zip(roles, replica_names(roles, process_name), strict=True)
    ]


def create(role: str, shared: ServiceContext, replica: str = "") -> Service:
    """The service of a role. `shared` is what all the services of this process have in common."""
    kind, _, name = role.partition(":")
    context = replace(shared, name=name or kind, replica=replica or new_process_name())
    return _SERVICES.get(kind, worker.create)(context)
