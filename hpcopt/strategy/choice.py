"""Which strategy the settings name."""

from hpcopt.config.option import Origin
from hpcopt.config.settings import Settings, StrategyConfig
from hpcopt.strategy.async_sgd import AsyncSgd
from hpcopt.strategy.base import Strategy
from hpcopt.strategy.diloco import Diloco
from hpcopt.strategy.easgd import Easgd
from hpcopt.strategy.sync import Sync

STRATEGIES: dict[str, type[Strategy]] = {"sync": Sync, "easgd": Easgd, "diloco": Diloco, "async": AsyncSgd}


def strategy_of(settings: StrategyConfig) -> type[Strategy]:
    """The class, whose traits can be read without building it."""
    return STRATEGIES[settings.strategy]


def with_strategy_defaults(settings: Settings, replicas: int) -> Settings:
    defaults = strategy_of(settings).defaults(settings, replicas)
    return settings.knowing(replicas=replicas).layered(Origin.DEFAULT, defaults)
