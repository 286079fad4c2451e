"""A run is a list of phases. Each says where batches come from, and until which update."""

from typing import Any

from rlpipe.buffers.batch_loader import BatchLoader
from rlpipe.buffers.samplers import Sampler
from rlpipe.buffers.storage import Batch


class Phase:
    """Supplies batches of recorded data until the run has made `end` updates. It saves the state of `sampler`."""

    name = "offline"

    def __init__(self, sampler: Sampler, batches: BatchLoader, end: int) -> None:
        self.sampler = sampler
        self.batches = batches
        self.end = end
        self.seconds = 0.0
        """The time spent in this phase, without the hooks."""

    @property
    def begun(self) -> bool:
        """Whether it has any state to save."""
        return True

    def ready(self, step: int) -> bool:
        """Tell whether the update that follows `step` earlier ones can be made. Until then, `prepare` is called."""
        return True

    def prepare(self) -> None:
        """Do a little of the work that the next update waits for, such as one environment step."""

    def batch(self, step: int) -> Batch:
        return self.batches[step]

    def report(self) -> dict[str, float]:
        """Return metrics about the time since the last report."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "priorities": self.sampler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]
        if state["priorities"]:
            self.sampler.load_state_dict(state["priorities"])
