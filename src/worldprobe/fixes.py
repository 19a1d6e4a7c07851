"""The repairs that a report may print, as `wp.fixes`. Each has `apply(subject)`, which returns the repaired subject."""

from worldprobe.repairs.actions import Action
from worldprobe.repairs.actuators import DeadZone, Lag, RateLimit, Saturation
from worldprobe.repairs.adapter import Adapter
from worldprobe.repairs.base import Fix
from worldprobe.repairs.bounds import Clip
from worldprobe.repairs.components import Components
from worldprobe.repairs.conduct import Scores, SendBest, Start
from worldprobe.repairs.delays import ActionAdvance, ActionDelay, ObservationDelay, SensorDelay
from worldprobe.repairs.distortions import Decode, Straighten
from worldprobe.repairs.eval_mode import EvalMode
from worldprobe.repairs.framing import Reframe
from worldprobe.repairs.head_scale import Rescale
from worldprobe.repairs.images import Image
from worldprobe.repairs.observations import Observation
from worldprobe.repairs.outputs import Renormalise, Residual
from worldprobe.repairs.parameters import Parameters
from worldprobe.repairs.planners import Search, StandardPlanner
from worldprobe.repairs.policies import PolicyOutput, UsualAction
from worldprobe.repairs.reward_inputs import RewardInput
from worldprobe.repairs.settings import Discount, Setting
from worldprobe.repairs.state_update import Afresh, FrameOrder, Restack
from worldprobe.repairs.step_size import StepSize
from worldprobe.repairs.terms import Equation, RewardTerms
from worldprobe.repairs.wrapping import Wrap

__all__ = [
    "Action",
    "ActionAdvance",
    "ActionDelay",
    "Adapter",
    "Afresh",
    "Clip",
    "Components",
    "DeadZone",
    "Decode",
    "Discount",
    "Equation",
    "EvalMode",
    "Fix",
    "FrameOrder",
    "Image",
    "Lag",
    "Observation",
    "ObservationDelay",
    "Parameters",
    "PolicyOutput",
    "RateLimit",
    "Reframe",
    "Renormalise",
    "Rescale",
    "Residual",
    "Restack",
    "RewardInput",
    "RewardTerms",
    "Saturation",
    "Scores",
    "Search",
    "SendBest",
    "SensorDelay",
    "Setting",
    "StandardPlanner",
    "Start",
    "StepSize",
    "Straighten",
    "UsualAction",
    "Wrap",
]
