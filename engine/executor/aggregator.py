"""From every worker's output of a step to the one that the scheduler sees."""

from collections import Counter
from collections.abc import Iterable

from kvevents.engine.step import EMPTY_OUTPUT, ConnectorOutput, StepOutput


class OutputAggregator:
    """A transfer is finished once every worker has said so, in whichever steps they say it."""

    def __init__(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self._sending: Counter[str] = Counter()
        self._recving: Counter[str] = Counter()
        self._failed: set[str] = set()

    def merge(self, outputs: list[StepOutput]) -> StepOutput:
        """`outputs` is in the workers' order, so its last is from the last stage."""
        reports = [output.connector for output in outputs if output.connector]
        if not reports:
            return outputs[-1]
        sent = self._count(self._sending, (report.finished_sending for report in reports))
        received = self._count(self._recving, (report.finished_recving for report in reports))
        self._failed.update(*(report.failed_recving for report in reports))
        failed = received & self._failed
        self._failed -= failed
        merged = ConnectorOutput(sent, received, failed) if sent or received else None
        token_ids = outputs[-1].token_ids
        return StepOutput(token_ids, merged) if token_ids or merged else EMPTY_OUTPUT

    def _count(self, votes: Counter[str], reports: Iterable[frozenset[str]]) -> frozenset[str]:
        for handles in reports:
            votes.update(handles)
        finished = frozenset(h for h, count in votes.items() if count == self._num_workers)
        for handle in finished:
            del votes[handle]
        return finished
