"""Runs several checks of one tree, each in its own clean checkout, so that none sees another's writes."""

import os
from collections import deque
from collections.abc import Sequence

from crucible.execution.check_environments import CheckEnvironments
from crucible.execution.clean_checkout import CleanCheckout
from crucible.execution.process_runner import ProcessRunner
from crucible.execution.requests import CheckResult, CheckSpec
from crucible.utils.concurrency import gather_or_cancel, run_in_thread

# Each checkout has its own copy of the dependencies, so this bounds the disk use of one batch.
_MAX_CHECKOUT_COUNT = max(4, (os.process_cpu_count() or 1) // 2)


class CheckBatch:
    """`checkout` must be clean. The batch leases further checkouts of the same tree from `environments`."""

    def __init__(
        self,
        environments: CheckEnvironments,
        processes: ProcessRunner,
        checkout: CleanCheckout,
        checks: Sequence[CheckSpec],
        *,
        needs_edits: bool,
    ) -> None:
        self._environments = environments
        self._processes = processes
        self._checkout = checkout
        self._tree = checkout.tree
        self._checks = checks
        self._needs_edits = needs_edits
        self._pending_indexes = deque(range(len(checks)))
        self._results: dict[int, CheckResult] = {}
        self._edited_trees: dict[int, str] = {}

    async def run_checks(self) -> tuple[CheckResult, ...]:
        """Return the results in the order of the checks."""
        # Setup would have to run again in each further checkout, which costs more than concurrency saves.
        max_count = _MAX_CHECKOUT_COUNT if self._checkout.has_relocatable_setup else 1
        first_indexes = [self._pending_indexes.popleft() for _ in self._checks[:max_count]]
        await gather_or_cancel(
            self._run_in_new_checkout(index) if index else self._run_pending_checks(self._checkout, index)
            for index in first_indexes
        )
        return tuple(result for _, result in sorted(self._results.items()))

    async def combine_edits(self) -> str:
        """Return the tree with all the checks' edits to tracked files, or without them unless `needs_edits`.

        If checks made different edits, they run again in sequence, so that each edits the other's output.
        """
        checks_by_tree = {tree: self._checks[index] for index, tree in sorted(self._edited_trees.items())}
        checks_by_tree.pop(self._tree, None)
        if len(checks_by_tree) <= 1:
            return next(iter(checks_by_tree), self._tree)
        await self._environments.reset_checkout(self._checkout, self._processes)
        for check in checks_by_tree.values():
            await self._processes.run_check(check, self._checkout)
        return await run_in_thread(self._checkout.capture_tracked_files)

    async def _run_in_new_checkout(self, index: int) -> None:
        async with self._environments.open_checkout(self._processes, self._tree) as checkout:
            await self._run_pending_checks(checkout, index)

    async def _run_pending_checks(self, checkout: CleanCheckout, index: int) -> None:
        """Run the check at `index`, and then those that no other checkout has taken."""
        while True:
            self._results[index] = await self._processes.run_check(self._checks[index], checkout)
            if self._needs_edits:
                self._edited_trees[index] = await run_in_thread(checkout.capture_tracked_files)
            if not self._pending_indexes:
                return
            index = self._pending_indexes.popleft()
            await self._environments.reset_checkout(checkout, self._processes)
