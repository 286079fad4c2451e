"""The kinds of fault that the audit reports: what each is, what it does to training, and its remedy."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Fault:
    kind: str
    severity: Severity
    what: str
    effect: str
    remedy: str
    option: Literal["cut_at", "exclude_episodes", "timeout_at"] | None = None
    limit: int | None = None
    camera: str | None = None

    def about(self, **names: Any) -> "Fault":
        return replace(self, what=self.what.format(**names), limit=names.get("limit"), camera=names.get("camera"))

    def rated(self, severity: Severity) -> "Fault":
        return replace(self, severity=severity)


_WRONG_TARGET = "Values bootstrap from another episode, and windows and returns run across the two."

UNREADABLE = Fault(
    "unreadable",
    "error",
    "{reason}",
    "Loading stops there. The audit has not seen these rows, and does not count them.",
    "Correct what it names, or get the file again. If other parts are whole, data.skip_damaged=true loads them",
)
NEEDS_COLUMNS = Fault(
    "unreadable", "error", "{reason}", "The audit has seen no row.", "Run it again with --column for each role"
)
READER_WARNING = Fault("reader_warning", "warning", "{message}", "Training would say the same.", "Check that you agree")
RESET = Fault(
    "unflagged_reset",
    "error",
    "The state jumps as in a reset, with no flag",
    _WRONG_TARGET,
    "End the episodes there",
    "cut_at",
)
JUMP = Fault(
    "unflagged_reset",
    "warning",
    "The state jumps with no flag, which may be a reset",
    f"If it is: {_WRONG_TARGET[0].lower()}{_WRONG_TARGET[1:]}",
    "Look at the traces (--html). If they show resets, end the episodes there",
    "cut_at",
)
BROKEN_CHAIN = Fault(
    "unflagged_reset",
    "warning",
    "An episode ends with no flag: the stored successor is not the following row",
    "rlpipe sets a timeout there. Tools that go by flags join the episodes.",
    "Nothing needs doing here. rlpipe.convert writes a copy with the flags",
)
NO_RESET = Fault(
    "flag_without_reset",
    "warning",
    "The state runs on across a {flag}, with no reset",
    "One episode counts as two, so its return is split. After a terminal, values also stop bootstrapping.",
    "If the recorder did not mean that, correct the flags, or leave these episodes out",
    "exclude_episodes",
)
ONE_RECORDING = Fault(
    "flag_without_reset",
    "info",
    "Timeouts divide one continuous recording into episodes of a fixed duration",
    "Values bootstrap across them, and each piece has a return of its own.",
    "Nothing needs doing",
)
JUMPING_COLUMNS = Fault(
    "jumping_column",
    "info",
    "The state jumps in {columns} in most episodes, while the other columns move as usual",
    "The audit takes that for their nature, as with a gripper or a daily total, and not for resets.",
    "If only these columns would show a reset, check the recorder's flags yourself",
)
FOREIGN_SUCCESSOR = Fault(
    "foreign_successor",
    "warning",
    "The stored successor belongs to another episode",
    "There, values bootstrap from a state that the action did not lead to.",
    "Forget these successors",
    "cut_at",
)
BLANK_SUCCESSOR = replace(FOREIGN_SUCCESSOR, what="The stored successor is all zeros")
FOREIGN_AFTER_TERMINAL = Fault(
    "foreign_successor",
    "warning",
    "A terminal row's stored successor belongs to another episode",
    "TD targets do not read it, but a model of the dynamics does.",
    "For such a model, forget these successors",
    "cut_at",
)
NO_DYNAMICS = Fault(
    "resets_unchecked",
    "info",
    "No state shows which row follows which",
    "The audit cannot see resets in these rows.",
    "Check the recorder's flags yourself",
)
TERMINAL_AT_LIMIT = Fault(
    "terminal_at_time_limit",
    "error",
    "Terminals stand at exactly {limit:,} steps, which looks like a time limit",
    "Values learn that the task ends there, though nothing in the state says so.",
    "Treat them as timeouts",
    "timeout_at",
)
FIXED_DURATION = Fault(
    "terminal_at_time_limit",
    "info",
    "Episodes end in a terminal after a fixed duration of {limit:,} steps",
    "Values learn that nothing follows, which is right if the task ends there.",
    "If only the recording ends there, treat them as timeouts",
    "timeout_at",
)
OVERLONG = Fault(
    "overlong_episode",
    "warning",
    "An episode runs past the time limit of {limit:,} steps",
    f"If it hides a reset: {_WRONG_TARGET[0].lower()}{_WRONG_TARGET[1:]}",
    "If the recorder did reset at the limit, end the episodes there",
    "cut_at",
)
TERMINAL_RUN = Fault(
    "terminal_run",
    "warning",
    "Terminals stand on consecutive rows",
    "Each after the first is an episode of one step, which distorts lengths and returns.",
    "If the agent walks on after a terminal, as in AntMaze, name the task, or load a Recording with "
    "terminal_resets=False",
)
WALKS_ON = Fault(
    "terminal_run",
    "info",
    "Terminals stand on consecutive rows, where the agent walks on",
    "rlpipe keeps them in one episode, and each stops bootstrapping.",
    "Nothing needs doing",
)
CUT = Fault(
    "cut_episode",
    "warning",
    "The recording of an episode stops before the task ends or its time is up",
    "Its transitions are valid, but its return is too low for ranking episodes or conditioning on returns. "
    "The statistics here leave it out.",
    "For those methods, leave these episodes out",
    "exclude_episodes",
)
DUPLICATE = Fault(
    "duplicate_episode",
    "warning",
    "An episode repeats every state and action of an earlier one",
    "It is drawn more often than the others.",
    "Leave the copies out",
    "exclude_episodes",
)
FILLER = Fault(
    "filler_rows",
    "error",
    "Rows of zeros stand among the real ones",
    "They teach transitions that never happened, and shift the normaliser.",
    "Leave these episodes out",
    "exclude_episodes",
)
REST_AT_ZERO = Fault(
    "filler_rows",
    "info",
    "The state moves smoothly to or from rows of zeros",
    "They look like a rest at the origin, but could be padding.",
    "Nothing needs doing, unless the recorder pads its episodes",
)
NON_FINITE = Fault(
    "non_finite",
    "error",
    "{name!r} holds NaN or infinite values",
    "One such row would make every weight NaN, so loading refuses the data.",
    "Leave these episodes out",
    "exclude_episodes",
)
CONSTANT = Fault(
    "constant_column",
    "info",
    "{name!r} never changes in {columns}",
    "A policy learns nothing of it, and may act oddly if it moves in use.",
    "If it should move, check the sensor or the recorder",
)
OUT_OF_BOUNDS = Fault(
    "action_out_of_bounds",
    "warning",
    "Actions lie outside {bounds}",
    "A bounded policy cannot imitate them, and the environment probably clipped them.",
    "If the bounds are wider, give action.low and action.high. Otherwise leave these episodes out",
    "exclude_episodes",
)
FROZEN = Fault(
    "frozen_frames",
    "warning",
    "Camera {camera!r} repeats one picture while the state moves",
    "A policy learns to act on a stale picture, or to ignore the camera.",
    "Unless the motion is out of its view, drop the camera (data.cameras), or leave these episodes out",
    "exclude_episodes",
)
BLACK = Fault(
    "black_frames",
    "warning",
    "Camera {camera!r} shows black",
    "A policy learns to act without seeing.",
    "Drop the camera (data.cameras), or leave these episodes out",
    "exclude_episodes",
)
MISSING = Fault(
    "missing_frames",
    "error",
    "Camera {camera!r} cannot be read from a missing frame on ({reason})",
    "Loading with this camera is refused.",
    "Drop the camera (data.cameras), or leave these episodes out",
    "exclude_episodes",
)
