"""Immutable domain types that all higher layers share."""
