"""Which strategy the settings name."""

from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.strategy.async_sgd import AsyncSgd
from hpcopt.strategy.background_async import BackgroundAsync
from hpcopt.strategy.base import Strategy
from hpcopt.strategy.carry import Carry
from hpcopt.strategy.easgd import Easgd
from hpcopt.strategy.pooled import Pooled
from hpcopt.strategy.sync import Sync

STRATEGIES: dict[str, type[Strategy]] = {"sync": Sync, "easgd": Easgd, "diloco": Carry, "async": AsyncSgd}


def strategy_of(settings: Settings) -> type[Strategy]:
    """The class, whose traits can be read without building it."""
    if settings.pool:
        return Pooled
    if settings.carries:
        return Carry
    named = STRATEGIES[settings.strategy]
    return BackgroundAsync if named is AsyncSgd and settings.in_background else named


def with_strategy_defaults(settings: Settings, replicas: int, on_a_node: int = 1) -> Settings:
    """Also settles the size of the sync groups, from the replicas `on_a_node`."""
    if settings.pool or settings.sync_group == "node":
        settings = settings.restating(sync_group=str(replicas if settings.pool else on_a_node))
    members, rest = divmod(replicas, settings.group_size)
    if rest:
        raise InputError(
            f"--sync-group {settings.sync_group} does not divide the replicas, of which there are {replicas}.",
            "Give node, or a number that does.",
        )
    defaults = strategy_of(settings).defaults(settings, members)
    return settings.knowing(replicas=replicas).layered(Origin.DEFAULT, defaults)
