"""The terminal user interface: the chat, progress cards, question dialogs, screens and themes."""
