"""Models that are named by a hub id: choosing their files, and fetching those."""
