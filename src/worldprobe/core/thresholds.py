"""Every number that a verdict turns on, each with its reason.

Sample sizes, budgets and numerical tolerances stay beside the code that uses them. Unless a line says otherwise, an
error is squared and is counted in units of the error of a trivial guess, such as "nothing changes".

A check has a *margin*, beyond which its defect is a sign, and may have a *decisive* size, from which the defect is a
finding although no repair was found. Trained agents that work well show signs, but not defects of that size.
"""

# Statistics

ALPHA = 0.05
"""The chance of any false claim in one result, or in one whole report."""
FEWEST_TO_RULE_OUT = 30
"""With fewer independent units, intervals of skewed outcomes cover too seldom to clear anything."""
MOSTLY_TIED = 0.5
"""If this share of paired outcomes differ by the very same amount, the others are rare and may not have shown."""
RARE_EPISODES = 0.05
"""A part is ruled out only on so many episodes that a gain confined to this share of them would have shown."""

# The margin on return

MARGIN_OF_LEAD = 0.05
"""Of the better arm's lead over the floor. For a success rate, that is 5 points."""
MARGIN_OF_SPREAD = 0.25
"""Of the deviation of the better arm's returns: a small effect, by the usual convention."""
MARGIN_OF_MEAN = (0.01, 0.2)
"""Limits on the last, as shares of the mean: equal returns must leave some margin, and a long tail not too much."""
NEGLIGIBLE_LEAD = 0.01
"""A lead below this share of the distance between the two floors gives no scale."""

# Agreement with real steps

NEGLIGIBLE_ERROR = 0.005
"""Errors below this are not worth improving on: an edit that only polishes them mends nothing."""
SOUND_VALUE_ERROR = 0.12
"""Nor are smaller errors in imagined changes of value: a false edit can flatter a sound model's that far."""
WORTH_MENDING = 3 * NEGLIGIBLE_ERROR
"""A measure whose error is below this has nothing for an edit to explain."""
NEARLY_EXACT = 0.04
"""An edit that leaves less than this needs no comparison with a freer fit."""
IMPROVED = 0.5
"""An edit mends a measure if it leaves this share of its error. Tuning a sound model seldom does so much."""
RESTORED = 0.35
"""The most error that a mended measure may keep. Sound trained models have up to about 0.25."""
SOUND_ERROR = 0.25
"""Sound trained models have errors of up to about this. Within it, scans end early, and refits need a hint."""
ON_SCALE = 0.3
"""A reward head that errs, with no rescaling, by less than this many deviations of the reward has its scale."""
HARMED = 1.3
"""A true repair multiplies no measure's error by this much."""
MOSTLY_LUCK = 0.5
"""If this share of an error is the model's own randomness, an edit that lowers it only quiets that."""
ERROR_REMOVED = 0.2
"""The margin on the share of held-out error that a repair removes."""

# The search for edits. Its loss is the sum of the logarithms of the measures' errors.

WORTH_TUNING = 0.01
"""A smaller fall in loss ends the tuning of a guess."""
WORTH_PATIENCE = 0.1
"""Many numbers, which are dear to tune, go on for as long as each round gains this much."""
WORTH_RACING = 0.25
"""An edit that lowers the loss by less is not worth closed-loop episodes."""
CLEARLY_WORSE = 0.5
"""A scan goes no further from no change once the loss has risen by this much."""
A_STEP = 0.8
"""A search goes on only from a step that leaves less than this share of some measure's error."""
PRICE_OF_A_MISTAKE = (0.35, 3.0)
"""The least and the most loss that supposing one more mistake must save."""
PRICE_SHARE = 0.06
"""Between those, it is this share of all that is explained: a gross fault lets any extra number shave off more."""
LEFT_OVER = 0.1
"""Edits that leave only this share of the removable error are enough. A sound model's errors can be shaved too."""
AS_GOOD_A_FIT = 0.1
"""Two edits fit alike if their losses differ by less than this share of what is explained."""
AS_SIMPLE = 0.35
"""Two edits are equally simple if they differ by less than this many supposed mistakes."""
SHARED_GAIN = 0.5
"""A channel whose gain is another's supposes this much less of a mistake, since units are often wrong for several."""
PRICE_OF_A_KNOWN_MISTAKE = 0.8
"""An edit that the data's own layout points to beats a free one that does the same."""
PRICE_OF_A_NORMALISER = 4.0
"""It is one mistake, but with so many free numbers it must lose to a group of channels that share one gain."""
PRICE_OF_A_MOTOR = 1.3
"""A limit or a lag is a shape and a size, so it must fit better than a plain gain or delay."""
PRICE_OF_RESTACKING = 1.3
"""Showing an encoder its frames backwards also mends one that is merely a step behind, which is the simpler mistake."""
SAME_UNITS = 1.06
"""A gain within this factor of a known change of units is taken for it, if that fits about as well."""
PRICE_OF_UNDOING = 0.5
"""An edit counts this much more if the decoder must share it, since it then changes two functions."""
PRICE_OF_MIRRORING = 1.0
"""And this much more if it reverses every observation. Reversing the action does the same in a symmetric system."""
SAME_SIZE = 1.05
"""A gain within this factor of 1 or -1 changes no size."""
NEAR_A_SIGN = 0.2
"""A gain this close to -1 is taken for a plain change of sign, if that fits about as well."""
SAME_CHANNEL = 0.7
"""A decoded channel that correlates this well with a real one is a distorted copy of it."""
VISIBLE_DISTORTION = 0.1
"""Such a copy's gain, and its offset in deviations, count from this size."""
LIKE_A_NORMALISER = 0.5
"""Gains follow the channels' spreads if their logarithms differ by less than this share. Training's spreads differ."""
UNIT_LENGTH = 0.02
"""Channels whose length is this near to 1 are a quaternion, or the cosine and sine of an angle."""
SLIGHT_GAIN = 1.3
"""A gain within this factor of 1 may only recalibrate a model that is wrong in some other way."""
KEPT_NEARBY = 0.5
"""A true gain that is off by `SAME_SIZE` still explains more than this share of what it did."""
TYPICAL_STEP = 0.2
"""Error is patchy if the median step has less than this share of it. A wrong gain on a Laplace signal gives 0.48."""
LARGEST_GAIN = 2000.0
"""No change of units is larger. Beyond it a channel drowns the others, which flatters some measures."""
LEFT_TO_ADAPTER = 0.15
"""An edit is incomplete if it leaves this share of the removable error to an adapter on top of it."""
LEFT_TO_REFIT = 6.0
"""An edit only hides a fault if a refit has this many times less error. Refits beat sound models by less."""

# Wrong terms

LEFT_BY_TERMS = 0.05
"""Terms explain an error if a network finds less than this share of it beyond them. Mimicking a curve leaves more."""
LEFT_BESIDE_TERMS = 0.25
"""Noise included, no channel may keep this share of the worst one's error."""
CANCELLING = 0.25
"""Two terms that cancel at this share of the steps describe a region. Unrelated ones do so at about 6%."""
NO_TERM = 0.1
"""A weight that is below this share of another is none."""

# Residuals. Their sizes are root mean squares, as shares of a channel's usual change in one step.

SLIGHT_RESIDUAL = 0.02
"""A smaller systematic error is no more than another integrator gives."""
PLAIN_RESIDUAL = 0.1
"""Terms of this size are a defect, whatever they leave. Well-trained networks have smaller ones."""
UNNAMED_RESIDUAL = 0.2
"""So is a predictable error of this size that no few terms explain."""
RESIDUAL_REMOVED = 0.02
"""The margin on the share of held-out error that a correction removes. Noise may be nearly all of that error."""
WORTH_A_TERM = 0.08
"""A further term must add this share of what the terms explain."""
NEARLY_ALL = 0.8
"""Terms are the whole account if they remove this share of what a fit with every term does."""
WHITE_NOISE = 0.15
"""Errors that correlate less than this with the last few are noise."""
LASTING = 0.3
"""An error that correlates this well with the last one comes from a force, and not from noise."""
IS_A_RATE = 0.8
"""A channel that correlates this well with another's change is its velocity."""

# Parameters

WRONG_PARAMETER = 0.02
"""A parameter within this share of its fitted value is right."""
KNOWN_PARAMETER = 0.1
"""Logs vouch for a parameter if its whole interval lies within this share of its value."""
LEFT_OF_THE_MISFIT = 0.05
"""Some parameters fit as well as all do if they leave less than this share of the misfit,"""
LEFT_BESIDE_THE_REST = 0.1
"""and add less than this share to the error that all of them leave."""
SAME_EFFECT_EXACTLY, SAME_EFFECT_NEARLY = 3e-3, 0.05
"""Parameters are confounded if their effects cancel to within this share. Finite differences resolve no less."""
SEPARATES = 0.2
"""A motion separates parameters if this share of their effects no longer cancels."""
ODD_RUN_DEVIATIONS = 6.0
"""A run is odd if its own value of a parameter lies so many of the others' deviations from theirs,"""
ODD_RUN_GAP = 0.05
"""differs by this share,"""
ODD_RUN_GAIN = 0.1
"""and removes this share of that run's error."""
UNDONE = 0.5
"""A parameter only makes up for a missing term if adding that term undoes this share of its change."""
NEW_TERM = 0.002
"""A term is missing from a model if its parameters cannot mimic this share of it."""
NEW_LEFTOVER = 0.1
"""The same for a term that a fit leaves. One that is more like a parameter only takes back that fit's excess."""

# Lags

FOLLOWS = 0.8
"""A channel follows an action, as a servo does, if the delayed and smoothed action explains this share of it."""
PUSHED = 0.1
"""Otherwise an action must explain this share of the change that the state leaves unexplained."""
SECOND_ORDER = 0.7
"""A response is of second order if that leaves less than this share of a first-order fit's error."""
BY_CHANCE = 20
"""An idle input removes about one row's worth of error. With heavy tails and many channels, up to this many."""
SAME_LAG = 0.03
"""A lag that leaves less than this share more error than the best is never rejected."""

# Training runs

WORSE_VITAL = ((0.01, 1.0), (0.05, 0.5))
"""An error is worse if it rises by the amount and by the share of itself in one of these pairs."""
BROKEN_VITAL = (0.15, 1.0)
"""The same for an error that marks a break although return does not fall. Sound runs forget old data by less."""
ONSET = 0.25
"""A break starts where the loss reaches this share of its later size. Less is the run's usual wavering."""
WAVERING = 2.0
"""A fall must also be this many times the run's usual earlier fall."""
PLAIN_FALL = 3.0
"""A fall of this many margins is where a break starts, however much more is lost later."""
RESTORES = 0.5
"""A part is what changed if the earlier checkpoint's recovers this share of the loss."""
TRACKS = 0.6
"""The rank correlation with return from which an offline number tracks it."""

# Mechanisms

ESTIMATE_FAILS = 0.3
"""A linear estimate fails if it is off by this share of the real effect,"""
SLIGHT_SHARE, BESIDE_THE_STRONGEST = 0.03, 0.15
"""unless that is less than these shares of the whole behaviour, and of the strongest site's effect."""
UNREAD_DIRECTION = 1e-3
"""A direction that moves the output by less than this share of the strongest one's effect is not read."""
MISSED_BY_GRADIENTS = 0.05
"""Gradients are blind if the directions that they call unread carry this share of a patch's effect."""
CARRIES = 0.8
"""A subspace carries a behaviour if its interchange goes this share of the way from doing nothing to the aim."""
BEYOND_CHANCE = 0.1
"""The margin on a subspace's lead in interchange accuracy over random ones, or over an untrained model's."""
STEERED = 0.05
"""The margin on how far steering moves a variable, in its deviations."""
SIDE_EFFECT = 0.25
"""From this share of a change or an error, one in another variable counts by itself."""
SPARSER = 0.2
"""The margin on the share of a Gaussian's reconstruction error that real activations lack."""
FOLLOWS_A_VARIABLE = 0.2
"""A feature follows a variable that explains this share of it."""
SURELY_FOLLOWS = 3.0
"""In standard errors over episodes. A feature that fires in only a few of them stays below this."""
SURVIVES = 0.1
"""The margin on the share of a behaviour that is lost when a reconstruction is spliced in."""

# Edits to the heads, by their correlation with the truth

LINEAR_HEAD = 0.99
"""To call a reward's scale wrong. A logarithm or a square root of the truth reaches 0.95."""
ROUGH_HEAD = 0.95
"""To call it wrong if no curve fits better than a line. Trained heads are seldom closer than 0.99."""
REVERSED_HEAD = 0.9
"""To call its sign wrong, or to try a fitted line."""
REVERSED_VALUE = 0.45
"""To call a value's sign wrong. Negated, it must follow the returns as well as the weakest sound critics do."""
OPPOSED_REWARD = 0.7
"""Below minus this, negating the reward is tried."""
OPPOSED_VALUE = 0.3
"""Likewise for the value, which follows the returns of exploratory episodes only loosely."""
CURVE_FITS = 0.25
"""A curve mends a head if it leaves errors of less than this share of the reward's size."""
BETTER_FIT = 3.0
"""A fitted curve or discount must leave this many times less error than a plain gain."""
VALUE_LEVEL = 4.0
"""A sound value stands for a reward within this factor of the usual one. Exploration earns less than the agent."""
INVERTED_DONE = 0.8
"""A termination head whose mean error is larger gives the chance of going on."""
REWARD_SCALE = 1.4
"""A reward that is off by less than this factor weighs about rightly against a value."""
REWARD_OFFSET = 0.2
"""In deviations of the reward. A smaller offset hardly changes whether ending is good."""

# Refits

USEFUL_REFIT = 0.8
"""A refit with more error than this is hardly better than a trivial guess, and is not raced."""
BETTER_REFIT = 1.5
"""Nor is one unless the part that it replaces has this many times its error."""
CORRECTION_ERROR = 1.2
"""Correcting `predict` keeps what the heads rely on, so it may have this many times the error of replacing it."""
NEEDS_MEMORY = 0.03
"""A model of raw observations with more error than this tries a short memory."""
MEMORY_HELPS = 0.6
"""It keeps the memory if that leaves at most this share of the error."""

# Checks of the outcome and of the data

SOLVED_STARTS = 0.15
"""If more episodes than this succeed under both floors, success says little about the agent."""
OUT_OF_BOUNDS = 0.05
"""If more of the actions sent are out of bounds, and so are candidates, the planner counts on what it cannot have."""
DEPLOYED = 0.02
"""In half-ranges of the action, beyond each agent's own noise: more than rounding between two implementations."""
MISALIGNED = 0.1
"""The margin on how much more of each change another row's action explains."""
MISALIGNED_DECISIVE = 0.3
"""Feedback alone does not give another row such a lead."""
IDLE_ROW = 0.15
"""A log is shifted only if the right row's action has less than this share of the best row's credit."""
ACTIVE_ROW = (0.05, 0.5)
"""It is aligned if the right row explains this much of each change, and has this share of the best row's credit."""
NOVEL_ACTIONS = 0.02
"""Where less of an action is unpredictable from the observation and its neighbours, alignment cannot be tested."""
STALE = 0.6
"""The margin on the share of the usual effect that repeated actions lack. Saturation and friction take less."""
BEYOND_CONTROL = 3.0
"""Logs show a defect only if they have this many times as much of it as the environment's own episodes."""
FROZEN = 0.2
"""The least share of logged observations that must repeat."""
UNRELATED = 0.1
"""Actions that have less than this share of their expected effect have none."""
DECIDED_BY_ACTION = 0.8
"""Single steps can be judged only in a channel of whose change the action explains this much."""
SAME_EFFECT = 0.7
"""Two effects of actions are the same if their cosine is this high. Feedback gives the opposite of the real one."""
SHUFFLED = 0.02
"""The least share of logged actions that can be shown not to belong to their steps."""
OTHER_UNITS = 8.0
"""A channel whose range and steps are both this many times larger is in other units. A better policy gives less."""
DRIVEN = 0.3
"""Only channels of whose change new actions explain this much can show that."""
RESPONSE = (0.01, 0.05)
"""The share of a change's error that one earlier action must remove to show at all, and the most telling must."""
RECORDS_AN_ACTION = 0.99
"""A channel that correlates this well with an action only keeps a copy of it."""
NARROW_CONTRAST = 6.0
"""Training data is too narrow if error outside it is this many times the error on it,"""
NARROW_SHARES = (0.1, 0.75)
"""and this share of the steps met lie outside it, with this share of the error."""
CONCENTRATED = (0.5, 1.7)
"""A region is named if it holds this share of the error, and this many times its share of the steps."""

# Checks of perception

INSUFFICIENT = 0.25
"""The margin on the share of a channel's change that only raw history predicts. Small networks differ by less."""
INSUFFICIENT_DECISIVE = 0.5
"""Trained encoders drop detail, but not half of what the reward depends on."""
DROPPED = 0.7
"""A channel that a network reads from the latent at a lower R² is called lost."""
UNREAD_PIXELS = 0.2
"""A component of a picture must be read worse than this. From an exact latent of Pong, some are read at only 0.5."""
HARMLESS_LOSS = 0.05
"""A latent that loses less than this of the reward may rightly have dropped the rest."""
SUPPLIES = 0.6
"""An input is what the latent lacks if it supplies this share of what all raw history does."""
SKIPPED = 0.2
"""The share of steps at which an observation must go unread. Fewer can be a resting system."""
STALLED = 0.4
"""Sensors stall if, in this share of episodes, they freeze for this share of it while the state keeps as much pace."""
REGULAR = 0.9
"""Sensors have a rate of their own if this share of their updates is equally far apart."""
READ, UNREAD = 0.8, 0.5
"""A probe's R² above which a variable is listed as read, and below which as not read."""

# Checks of the dynamics

NEAR = 5
"""Verdicts rest on this many steps. Further out even a true model of a chaotic system does badly."""
PREDICTION = 0.25
"""The margin on error beyond a baseline's, and on error of reconstruction."""
PREDICTION_DECISIVE = 10.0
"""No model that was trained to predict a channel is this much worse than "nothing changes"."""
WORSE_RUN = 0.1
"""The margin on the logarithm of the error in one run, relative to "nothing changes"."""
ACTION_RESPONSE = 0.06
"""The margin on avoidable error, as a share of the squared effect of actions: a response that is off by a third."""
ACTIONS_MATTER = 0.01
"""Where actions account for less of each change, the response to them cannot be tested."""
NEGLECTED = 0.3
"""A model neglects its actions if it responds less strongly than this, relative to the real system."""
UNMATCHED_LATENT = 1.0
"""A latent with this much more error than "nothing changes" was probably never trained to match."""
PERSISTENT = 0.4
"""Successive changes that correlate this well are motion, which a model should foresee, and not drift."""
TOO_RANDOM = 0.85
"""The share of a model's error that is its own randomness, if that is a fault. A calibrated one has a half."""
LEFT_BY_A_MOTOR = 0.2
"""A limit or a lag is seen in the true state if it leaves this share of the error that the plain commands do."""
UNMODELLED = 0.6
"""The model lacks it if its response goes this share of the way from the real motor's to a perfect one's."""
IMAGINED_REWARD = 0.15
"""The margin on the error that imagination adds to the reward head."""
IMAGINED_VALUE = 0.35
"""The margin on the error of imagined changes of value. Sound trained agents have 0.05 to 0.25."""
OVERCONFIDENT = 0.15
"""The margin on how far 90% intervals fall short of that."""
UNDERCONFIDENT = 0.75
"""50% intervals that cover more often than this are noted as too wide."""
DISAGREEMENT = 0.1
"""The least rank correlation at which an ensemble's spread is said to predict its error."""

# Checks of imagined frames

FADED = 0.35
"""The margin on the share of moving objects' contrast that is lost. One of two objects is a half."""
FADED_DECISIVE = 0.6
"""A model that surely loses this much cannot plan or learn about those objects."""
MULTIPLIED = 0.5
"""The margin on the share that is gained. One copy of each object is 1."""
STILL_PRESENT = 0.4
"""Objects are followed for as long as this share of the real ones' contrast is in sight."""
NEARLY_WORST = 0.8
"""A loss is reported at the first step at which it reaches this share of its largest size."""
AVOIDABLE_MOTION = 0.15
"""The margin on the error that a simple forecast avoids, where repeating the last frame has 1. Half speed has 0.25."""
AVOIDABLE_STEP = 0.2
"""The same margin for the displacement of one kind of object, which blur shortens a little."""
LAGGING = 0.4
"""The margin on how much nearer a decoded frame is to the real one before than to the next. A whole step has 2 to 4."""
BEATS_STANDING_STILL = 0.05
"""In units of the real motion, the least lead over a blurred last frame with which a model's motion can pass."""
WRONG_RESPONSE = 0.1
"""The margin on the lead of shuffled actions. Luck in the world brings a sound model's up to 0, but not past it."""
SCENE_DECAYS = 1.0
"""The margin on error beyond the last real frame's, in units of that frame's and a visible change together."""
NOISY_FRAMES = 1.0
"""Likewise for the differences between neighbouring pixels. Blur only lowers those."""
QUIET_UNIT = 0.1
"""In the search for a nearest latent, a unit that varies less than this share of the usual is not scaled up further."""
VIEWER_FAILS = 0.7
"""A viewer cannot read a channel of which it leaves this share of a blind guess's error."""
UNFAMILIAR = 0.5
"""A viewer is in doubt once this share of imagined latents lie further from its data than 95% of real ones do."""
ABOVE_CHANCE = 0.15
"""The margin on the share of pairs, beyond a half, in which the impossible clip is the more surprising."""
HARMLESS_SHIFT = 0.05
"""The margin on a squared shift, where that between unrelated moments is 1. It is about a fifth of the way there."""

# Checks of the objective

REWARD = 0.1
"""The margin on the share of the reward's variance that the head misses and a fitted network does not."""
REWARD_DECISIVE = 0.6
"""A head that misses this much more has little to do with the task."""
ON_POLICY_VALUE = 0.4
"""The same margin for the value on the agent's own episodes, whose returns are much noisier than rewards."""
LITTLE_EXPLAINED = 0.5
"""A head that leaves this share unexplained, beyond its margin, is not cleared by tying with the network."""
VALUE_SCALE = 2.0
"""A value whose scale is off by more is left undecided, since it may look further ahead than the returns do."""
REWARD_NOTED_SCALE = 1.25
"""A reward whose scale is off by more is noted. Alone, that changes no plan's rank."""
WRONG_SIGN = 0.9
"""The share of steps at which the reward must have the wrong sign for that to be claimed."""
FALSE_ENDINGS = 0.05
"""The margin on the chance of ending that the model gives a step that went on. It halves a 14-step plan's worth."""
MISSED_ENDINGS = 0.7
"""The margin on the share of real endings missed. A smooth head misses half of those at its edge."""
WITHIN_A_LIMIT, BEYOND_A_LIMIT = 0.99, 0.85
"""One limit tells two sets of steps apart if this share of one is within it, and this share of the other beyond."""
JUMP = 5.0
"""A head jumps if it changes by this many times its usual step, beyond what the real reward does."""
AT_A_SEAM = 0.8
"""The share of jumps that must cross one angle, and of its crossings that must be jumps."""
VALUE_MISMATCH = 0.75
"""The margin on 1 less the value's correlation with what followed. Sound critics have 0.1 to 0.55 off their policy."""
VALUE_UNDERRATED = 0.5
"""The margin on how far real steps beat the value. A sound critic's noise gives up to 0.3."""
VALUE_PROMISE = 0.4
"""The margin on the gap between the value and the best imagined return. Planning beats a sound critic by 0.15."""
NOISY_HEAD = 0.2
"""The share of a head's variance that is its own noise. Drawing one critic of an ensemble gives a few percent."""
BACKUP_GAP = 0.15
"""A value that is this share off its own one-step target is wrong there. Sound critics are off by a few percent."""
IMAGINED_RETURN = 0.5
"""The margin on a policy's imagined less real return, in deviations of the real one."""

# Checks of the planner

OUTRANKED = 0.2
"""The margin on the share of candidates that beat the plan sent. Acting on a mean of elites stays below their share."""
SENT_AS_CHOSEN = 0.03
"""A way of choosing that leaves less of the sent actions' variance is what the planner does."""
ACCOUNTED_FOR = 0.15
"""One that leaves more explains nothing. A softmax on a grid of temperatures, or with smoothing, leaves less."""
BETTER_ACCOUNT = 3.0
"""One account of what was seen is believed over another if it leaves this many times less error."""
WEIGH_ALIKE = 0.6
"""The temperature is too high if this share of the plans carries the weight. Working settings give under 0.3."""
HELD = 0.4
"""The share of decisions that repeat the last action with no search. Holding each for two steps gives 0.5."""
WARM_START = 0.25
"""A search starts from a plan if its candidates follow that with this slope. Clipping to the bounds halves it."""
ONE_SIDED = 0.6
"""In half-ranges of an action: how much must go untried, and to be called one-sided, how much more on one side."""
NO_SPREAD = 0.03
"""In half-ranges of an action: candidates that differ by less search nothing. Working samplers have 0.1 or more."""
LEFT_OF_A_GAP = 0.35
"""Inside the model, a change closes a gap in score if it leaves this share of it, and fails to if it gains no more."""
DREAMT_GAIN = 0.1
"""A setting is raced if, inside the model, it gains this share of the best plan's lead over random actions."""
SHORT_SIGHTED = 0.2
"""A higher discount is raced if the end of a plan weighs less than this."""
SHORTFALL = 0.15
"""The margin on how far the agent is behind a fixed plan in its own model. Replanning at each step usually wins."""
UNKEPT_PROMISE = 0.3
"""The margin on how far it is behind its own value head there."""
REGRET = 0.25
"""The margin on the audit's regret, as a share of the best plan's lead over an average one."""
REGRET_DECISIVE = 0.6
"""A distance with this much regret ranks plans hardly better than chance."""

# The race between repairs

HEAT_ERRORS = 1.5
"""An entrant is dropped once it is this many standard errors short. Heats only nominate, so they may be hasty."""
AS_GOOD_A_GAIN = 0.15
"""An entrant within this share of the leader's gain does as well, and the simpler then wins."""

# What an entrant supposes, in mistakes. Of those that do equally well, the cheapest wins. An edit costs about 1.

PRICE_OF_A_CURVE = 2.0
"""A fitted curve loses to a known one, and to a line."""
PRICE_OF_SENDING_BEST = 2.0
"""It leaves the planner's search as it is."""
PRICE_OF_AN_ADAPTER = 3.0
"""Where a refit only does as well, it was making up for the encoder."""
PRICE_OF_TERMS = 3.5
"""A few fitted terms. They too can make up for the encoder, but say more than a network does."""
PRICE_OF_A_REFIT = 4.0
"""A network in place of one part."""
PRICE_OF_A_DREAMT_SETTING = 4.1
"""It also does better inside the planner's own model. It can still steer round an error that a refit mends."""
PRICE_OF_MORE_SEARCH = 4.25
"""More search cannot make up for a wrong head, so it beats a change to one that recorded steps do not vouch for."""
PRICE_OF_A_SETTING = 5.0
"""Where a refit does as well, the model was shown to be wrong and the planner was not."""
PRICE_OF_A_PLANNER = 6.0
"""A whole other planner."""
PRICE_OF_A_MODEL = 12.0
"""A whole other model names no part, so it loses to any two repairs that do."""
PRICE_UNEXPLAINED = 4.5
"""An edit, or a weight on the value, that recorded steps do not vouch for. It loses a tie with a refit."""

# Finals

GIVE_UP = 0.2
"""A final ends once the interval at this error rate is below the margin, or is set to hold zero even at the end."""
LARGE_OF_LEAD = 0.1
"""A gain of this share of the lead over the floor is large. Nearly every agent can be improved by less."""
LARGE_OF_MEAN = 0.35
"""So is this share of the repaired agent's mean. In a regulation task, real bugs raise the cost 1.4 times or more."""
LARGE_OF_SPREAD = 0.8
"""Where no arm has a lead, a large gain is this many deviations of the floor's returns, by the usual convention."""
MOST_OF_LEAD = 0.5
"""A planner that gives up this share of what the same model can earn is at fault, with no other defect."""
