"""From a problem to the launches that compute it. Pure, given a snapshot of the tuning results."""
