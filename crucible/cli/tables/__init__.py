"""Tables. A command builds one `OutputTable`, which `plain` renders for a pipe and `terminal` with rich."""
