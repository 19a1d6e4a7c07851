"""The checks that a diagnosis runs, in the order of the report."""

from worldprobe.checks import (
    alignment,
    audit,
    choices,
    collapse,
    decodable,
    delay,
    deployment,
    floors,
    heads,
    imagined_return,
    prediction,
    stale_actions,
    sufficiency,
    training_mode,
    uncertainty,
    value,
)

CHECKS = (
    floors.CHECK,
    deployment.CHECK,
    alignment.CHECK,
    stale_actions.CHECK,
    delay.CHECK,
    training_mode.CHECK,
    prediction.CHECK,
    collapse.CHECK,
    sufficiency.CHECK,
    heads.CHECK,
    value.CHECK,
    uncertainty.CHECK,
    choices.CHECK,
    audit.CHECK,
    imagined_return.CHECK,
    decodable.CHECK,
)
