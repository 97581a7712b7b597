"""The dashboard: server-rendered pages, the operator's actions, and the Alertmanager webhook."""
