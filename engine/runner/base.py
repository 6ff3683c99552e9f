"""What every runner does around its model, so that every executor gets the same reports."""

from abc import ABC, abstractmethod

from kvevents.engine.connector.transfer import Connector
from kvevents.engine.step import EMPTY_OUTPUT, Shard, StepOutput, StepPlan


class ModelRunner(ABC):
    shard: Shard
    fingerprint: bytes  # equal where blocks are interchangeable
    cell_bytes: int  # of one block, for one layer and one head
    connector: Connector | None = None

    def execute(self, plan: StepPlan) -> StepOutput:
        """Run a step. A plan without chunks only begins transfers and collects their reports."""
        if self.connector and plan.connector:
            self.connector.begin(plan.connector)
        token_ids = self.compute(plan) if plan.chunks else {}
        report = self.connector.take_finished() if self.connector else None
        return StepOutput(token_ids, report) if token_ids or report else EMPTY_OUTPUT

    @abstractmethod
    def compute(self, plan: StepPlan) -> dict[str, list[int]]:
        """The new tokens by request, or nothing on a worker that does not sample."""

    @abstractmethod
    def read_blocks(self, block_ids: list[int], part: Shard) -> memoryview:
        """A copy of a part of this worker's shard. Called from the connector's threads."""

    @abstractmethod
    def write_blocks(self, block_ids: list[int], part: Shard, data: memoryview) -> None:
        """The inverse of `read_blocks`."""
