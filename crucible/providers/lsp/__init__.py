"""The language server client: definitions, references and diagnostics. A server starts at its first use."""

from crucible.providers.lsp.manager import LspManager
from crucible.providers.lsp.types import Diagnostic, LspError, SourceLocation

__all__ = ["Diagnostic", "LspError", "LspManager", "SourceLocation"]
