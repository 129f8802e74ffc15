"""Which services share a process, when there is no broker.

Services are fastest in one process, where slices pass by reference and the kernels release the GIL.
So they all stay in the main process, with three exceptions.

1. Plain Python needs the GIL, so the workers that run it get processes of their own. Each of these
   processes has one worker of every such pool. A run on files also has one such worker in the main
   process, for slices that take less time than it costs to hand them over.
2. A crash or hang of user code must not take a live source's SEB with it. If user code remains in
   the main process of a live run, the controller and the SEBs move to a process without any.
3. For the same reason, an SEB that runs modules does not share its process with another SEB,
   and a module without ports has a process to itself.

Slices pass between processes in Linux's shared memory, so other systems make no exception.
"""

from collections import Counter

from daqmill.components.model.stage import ROLES
from daqmill.components.plan import Plan
from daqmill.config.schema import Config
from daqmill.disk.linux import IS_LINUX, usable_cores
from daqmill.launch import roles
from daqmill.modules.wiring import wire_source


def without_broker(config: Config, plan: Plan) -> list[list[str]]:
    """The roles of each process. The controller is the first role of the first."""
    cores = usable_cores()
    needed = roles.needed(config, plan, dict.fromkeys(ROLES, cores))
    if not IS_LINUX:
        return [needed]
    user_code = [
        (roles.of_pool(stage.pool), node.code)
        for stage in plan.stages
        for node in stage.components
        if node.code.is_user_code
    ]
    plain = {role for role, code in user_code if not code.declared.compiled}
    counts = Counter(role for role in needed if role in plain)
    workers = [
        [role for role, count in counts.items() if index < count]
        for index in range(max(counts.values(), default=0))
    ]
    apart = [f"seb:{name}" for name in config.sources if wire_source(config, name) is not None]
    apart = apart if len(config.sources) > 1 else []
    apart += [role for role in needed if role.startswith("device:")]
    main = [role for role in needed if role not in plain and role not in apart]
    others = [*([role] for role in apart), *workers]
    compiled = any(role not in plain for role, _ in user_code)
    live = any(source.live for source in config.sources.values())
    if not live:
        main += [role for role in counts if role in ROLES and role not in config.replicas]
    if live and (compiled or _tap_runs_user_code(config)):
        readers = [role for role in main if role.partition(":")[0] in ("controller", "seb")]
        return [readers, main[len(readers) :], *others]
    return [main, *others]


def _tap_runs_user_code(config: Config) -> bool:
    """Whether it has a processor, or an output whose format a plug-in brings."""
    homes = (type(output).__module__ for output in config.outputs.values())
    return bool(config.processors) or not all(home.startswith("daqmill.") for home in homes)
