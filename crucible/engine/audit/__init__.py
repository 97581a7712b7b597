"""Stores a change's record, a hash chain of events, in git or in a bundle, and audits it."""
