"""The supervisor's tools, which read files, ask the operator and delegate tasks. None imports ADK."""
