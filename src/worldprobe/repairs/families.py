"""The families of repairs that a diagnosis tries."""

from worldprobe.repairs import (
    actions,
    actuators,
    adapter,
    bounds,
    components,
    conduct,
    delays,
    distortions,
    eval_mode,
    framing,
    head_scale,
    images,
    observations,
    outputs,
    parameters,
    planners,
    policies,
    refits,
    reward_inputs,
    seen_motors,
    settings,
    state_update,
    step_size,
    terms,
    wrapping,
)

EDITS = (
    observations.FAMILY,
    images.FAMILY,
    framing.FAMILY,
    wrapping.FAMILY,
    actions.FAMILY,
    components.FAMILY,
    step_size.FAMILY,
    delays.FAMILY,
    actuators.FAMILY,
    outputs.FAMILY,
    state_update.FAMILY,
    head_scale.FAMILY,
    distortions.FAMILY,
    reward_inputs.FAMILY,
    parameters.FAMILY,
)
"""Those that can name a mistake in the model from recorded steps alone."""
SEEN = (eval_mode.FAMILY, bounds.FAMILY, delays.SEEN, seen_motors.FAMILY, conduct.FAMILY, policies.FAMILY)
"""Those that undo what a check can see directly."""
STAND_INS = (
    *SEEN,
    adapter.FAMILY,
    state_update.AFRESH,
    distortions.BY_LEVEL,
    terms.FAMILY,
    refits.FAMILY,
    settings.FAMILY,
    planners.FAMILY,
)
"""Those that only closed loop can judge."""
FAMILIES = (*EDITS, *STAND_INS)
OF_THE_SEARCH = (settings.FAMILY, planners.FAMILY)
"""Those that change how widely or how far the planner searches."""
