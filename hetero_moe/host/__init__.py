"""What this host offers: cores, NUMA nodes, memory and folders."""
