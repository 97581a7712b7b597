"""Validate usage reports, and estimate their cost when the CLI reports none."""

import re
from dataclasses import replace

from crucible.backends.settings import BackendSettings
from crucible.domain.usage import Usage
lazy from crucible.providers.catalog import compute_cost, find_model, load_catalog


def subtract_usage(total: Usage, baseline: Usage) -> Usage:
    cost = None if total.cost is None or baseline.cost is None else total.cost - baseline.cost
    return Usage(
        total.input - baseline.input, total.output - baseline.output, total.cached - baseline.cached, cost
    )


def add_estimated_cost(usage: Usage, model_id: str, settings: BackendSettings) -> Usage:
    """Return `usage` with a cost from the model's prices, unless it already has a cost or has no tokens."""
    if usage.cost is not None or not (usage.input or usage.output):
        return usage
    return replace(usage, cost=compute_cost(find_model(model_id, settings.model_overrides), usage))


def add_claude_cost_bound(usage: Usage, model_id: str, settings: BackendSettings) -> Usage:
    """Like `add_estimated_cost`, but a model without prices gets the highest ones of its family.

    Claude Code reports its cost only at the end, and a budget that other dispatches share needs it earlier.
    """
    if (usage := add_estimated_cost(usage, model_id, settings)).cost is not None:
        return usage
    models = [model for catalog in load_catalog().values() for model in catalog.models]
    prefix = "".join(re.findall(r"claude-[a-z]+", model_id)[:1])
    family = [model for model in models if prefix and model.id.startswith(prefix)]
    candidates = family or [model for model in models if model.id.startswith("claude-")]
    return replace(usage, cost=max((compute_cost(model, usage) or 0 for model in candidates), default=None))


def compute_context_fraction(call_usage: Usage, model_id: str, settings: BackendSettings) -> float | None:
    """Return the fraction of the context window that one model call used, or None if its size is unknown."""
    model = find_model(model_id, settings.model_overrides)
    if not (model and model.context_window):
        return None
    return (call_usage.input + call_usage.output) / model.context_window
