"""General-purpose utilities that do not depend on Crucible's domain types."""
