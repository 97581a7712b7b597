"""Constructs and connects the components that run a task."""

from functools import cached_property

from crucible.engine.approvals.broker import ApprovalBroker
from crucible.engine.approvals.hosts import HostPermissions
from crucible.engine.approvals.question_recorder import QuestionRecorder
from crucible.engine.budget import BudgetTracker
from crucible.engine.delivery.target import TargetResolver
from crucible.engine.resources import ProjectResources
from crucible.engine.steps.dispatch import Dispatcher
from crucible.engine.steps.stations import StageRunner
from crucible.engine.task_recorder import TaskRecorder
from crucible.engine.task_workspaces import TaskWorkspaces
from crucible.execution.executor import Executor
from crucible.execution.local_executor import LocalExecutor
lazy from crucible.engine.delivery.base_update import BaseUpdater
lazy from crucible.engine.delivery.commit import Committer
lazy from crucible.engine.delivery.deliver import Deliverer
lazy from crucible.engine.delivery.message_validation import MessageValidator
lazy from crucible.engine.delivery.pull_request_sync import PullRequestSync
lazy from crucible.engine.delivery.signing import TerminalSigner
lazy from crucible.engine.review.commands import FeedbackCommands
lazy from crucible.engine.review.recorder import FeedbackRecorder
lazy from crucible.engine.steps.action import ActionRunner
lazy from crucible.engine.steps.checks import CheckRunner
lazy from crucible.engine.steps.escalation import Escalator
lazy from crucible.engine.task_commands import OperatorCommands


class SessionComponents:
    """The components whose events, costs and grants belong to one session, or to none.

    The first dispatch does not wait for the imports of those that only later steps use.
    """

    def __init__(
        self,
        resources: ProjectResources,
        budget: BudgetTracker,
        broker: ApprovalBroker,
        local_executor: LocalExecutor,
        default_executor: Executor,
        session_id: str | None,
    ) -> None:
        self._resources, self._budget, self._broker = resources, budget, broker
        self.recorder = recorder = TaskRecorder(resources, session_id)
        self.questions = QuestionRecorder(resources, session_id)
        self.targets = TargetResolver(resources)
        hosts = HostPermissions(resources, session_id, broker)
        self.workspaces = TaskWorkspaces(resources, recorder, hosts, local_executor, default_executor)
        dispatcher = Dispatcher(resources, recorder, budget, broker, self.workspaces)
        self.stages = StageRunner(resources, recorder, broker, self.workspaces, dispatcher)

    @cached_property
    def checks(self) -> CheckRunner:
        return CheckRunner(self._resources, self.recorder, self._broker, self.workspaces)

    @cached_property
    def base_updater(self) -> BaseUpdater:
        return BaseUpdater(self._resources, self.recorder, self.workspaces, self.checks)

    @cached_property
    def committer(self) -> Committer:
        signer = TerminalSigner(self._resources.repository, self._broker, self.recorder.session_id)
        return Committer(self._resources, self.recorder, self.workspaces, signer)

    @cached_property
    def deliverer(self) -> Deliverer:
        collaborators = (self._broker, self.workspaces, self.targets, self.base_updater, self.committer)
        return Deliverer(self._resources, self.recorder, *collaborators)

    @cached_property
    def commands(self) -> OperatorCommands:
        return OperatorCommands(self._resources, self.recorder, self.workspaces, self.targets, self.deliverer)

    @cached_property
    def messages(self) -> MessageValidator:
        return MessageValidator(self._resources, self.recorder, self.committer)

    @cached_property
    def pull_requests(self) -> PullRequestSync:
        return PullRequestSync(self._resources, self.recorder, self.workspaces, self.base_updater)

    @cached_property
    def feedback(self) -> FeedbackCommands:
        recorder = FeedbackRecorder(self._resources, self.recorder.session_id)
        return FeedbackCommands(self._resources, recorder, self.questions, self.messages)

    @cached_property
    def actions(self) -> ActionRunner:
        return ActionRunner(self._resources, self.recorder, self._budget, self.workspaces)

    @cached_property
    def escalator(self) -> Escalator:
        return Escalator(self._resources, self.recorder, self.workspaces)
