"""The ADK agent that converses with the operator, with its tools and its history."""
