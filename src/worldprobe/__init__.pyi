from . import fixes
from .adapters.libraries.conventions import ActionBlocks
from .adapters.libraries.mppi import PytorchMPPI
from .adapters.libraries.sheeprl import from_sheeprl
from .adapters.libraries.tdmpc2 import TDMPC2Planner, from_tdmpc2
from .checks.alignment import alignment
from .checks.audit import audit
from .checks.base import Check, Topic, Weight
from .checks.collapse import collapse
from .checks.controls import controls
from .checks.deployment import check_deployed
from .checks.failures import failures
from .checks.floors import floors
from .checks.heads import heads
from .checks.imagined_return import imagined_return
from .checks.lags import lags
from .checks.landscape import cost_landscape
from .checks.parameters import ParameterFit, fit_parameters
from .checks.planner_sweep import sweep_planner
from .checks.residuals import Residuals, residuals
from .checks.rollouts import Rollouts, rollouts
from .checks.sensitivity import sensitivity
from .checks.sufficiency import sufficiency
from .checks.surprise import surprise
from .checks.uncertainty import uncertainty
from .checks.video import video
from .checks.viewer import view
from .checks.vitals import vitals
from .comparison import Comparison, compare
from .core import nests, stats
from .core.actions import Actions
from .core.episodes import Episode, Episodes
from .core.errors import InputError
from .core.model import WorldModel
from .core.planners import CEM, MPPI, PerEpisode, Planner, RandomShooting, Scorer
from .core.progress import on_progress
from .core.randomness import Noise, Streams
from .core.stats import Estimate
from .core.subject import Deployed, Subject
from .core.verdicts import Basis, Component, Verdict
from .core.worlds import Simulator
from .engine.behaviours import Agent, Explore, Idle, Random
from .engine.chunks import checkpoints
from .engine.loop import Runs
from .engine.pools import workers
from .engine.runs import run_episodes
from .engine.trials import Trials
from .evidence.case import Case, Need
from .evidence.experience import collect, latents
from .inspection import inspect
from .interpret.editing.ablation import Ablation, ablate
from .interpret.editing.agent_benches import ClosedLoop, Decisions, Imagined
from .interpret.editing.doses import DoseResponse, dose_sweep
from .interpret.editing.forward import Forward
from .interpret.editing.patching import Patching, patch
from .interpret.editing.sites import Latent, Layer
from .interpret.editing.states import States, match
from .interpret.editing.usage import Eraser, usage
from .interpret.mechanisms.attribution import Attribution, attribute
from .interpret.mechanisms.feature_results import SparseFeatures
from .interpret.mechanisms.features import sparse_features
from .interpret.mechanisms.steering import Steering, steer
from .interpret.mechanisms.subspace_results import Subspace
from .interpret.mechanisms.subspaces import find_subspace
from .interpret.probing.probes import Probes, probe, probe_arrays
from .interpret.substitution import Substitution, substitute
from .interpret.swaps import Oracle
from .jobs import assert_healthy, diagnose
from .readers.reading import read_episodes
from .readers.videos import read_video
from .repairs.base import Family
from .repairs.from_logs import find_repairs
from .repairs.refits import refit
from .replays import replay
from .report.report import Report
from .results.base import Result, Shown, conclusions
from .results.findings import Finding
from .results.sections import Chart, Claim, Section, Series, Table, judged, untested
from .results.text import plain
from .subject_files import load_subject
from .timelines.results import Timeline
from .timelines.study import timeline

__all__ = [
    "CEM",
    "MPPI",
    "Ablation",
    "ActionBlocks",
    "Actions",
    "Agent",
    "Attribution",
    "Basis",
    "Case",
    "Chart",
    "Check",
    "Claim",
    "ClosedLoop",
    "Comparison",
    "Component",
    "Decisions",
    "Deployed",
    "DoseResponse",
    "Episode",
    "Episodes",
    "Eraser",
    "Estimate",
    "Explore",
    "Family",
    "Finding",
    "Forward",
    "Idle",
    "Imagined",
    "InputError",
    "Latent",
    "Layer",
    "Need",
    "Noise",
    "Oracle",
    "ParameterFit",
    "Patching",
    "PerEpisode",
    "Planner",
    "Probes",
    "PytorchMPPI",
    "Random",
    "RandomShooting",
    "Report",
    "Residuals",
    "Result",
    "Rollouts",
    "Runs",
    "Scorer",
    "Section",
    "Series",
    "Shown",
    "Simulator",
    "SparseFeatures",
    "States",
    "Steering",
    "Streams",
    "Subject",
    "Subspace",
    "Substitution",
    "TDMPC2Planner",
    "Table",
    "Timeline",
    "Topic",
    "Trials",
    "Verdict",
    "Weight",
    "WorldModel",
    "ablate",
    "alignment",
    "assert_healthy",
    "attribute",
    "audit",
    "check_deployed",
    "checkpoints",
    "collapse",
    "collect",
    "compare",
    "conclusions",
    "controls",
    "cost_landscape",
    "diagnose",
    "dose_sweep",
    "failures",
    "find_repairs",
    "find_subspace",
    "fit_parameters",
    "fixes",
    "floors",
    "from_sheeprl",
    "from_tdmpc2",
    "heads",
    "imagined_return",
    "inspect",
    "judged",
    "lags",
    "latents",
    "load_subject",
    "match",
    "nests",
    "on_progress",
    "patch",
    "plain",
    "probe",
    "probe_arrays",
    "read_episodes",
    "read_video",
    "refit",
    "replay",
    "residuals",
    "rollouts",
    "run_episodes",
    "sensitivity",
    "sparse_features",
    "stats",
    "steer",
    "substitute",
    "sufficiency",
    "surprise",
    "sweep_planner",
    "timeline",
    "uncertainty",
    "untested",
    "usage",
    "video",
    "view",
    "vitals",
    "workers",
]
