"""`crucible eval`: replays the repository's commits on each route, and scores the results by their tests."""
