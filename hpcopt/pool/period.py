"""How many steps each job takes in a round."""

import math

LOOKS_A_ROUND = 16
FEWEST_ROUNDS = 50
"""With fewer, a run comes close to one average of models that were trained apart."""
_ROUND_TO_COST = 5


def period_for(least: int, cost_in_steps: float, steps_a_job: float) -> int:
    """Several times what an exchange costs, unless the run would then have too few rounds."""
    return max(least, math.ceil(min(_ROUND_TO_COST * cost_in_steps, steps_a_job / FEWEST_ROUNDS)))
