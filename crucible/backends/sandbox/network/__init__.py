"""Each sandbox's network: private ports, the host's services, and an allow-list of other hosts."""
