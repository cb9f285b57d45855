"""From a problem to the launches that compute it. Pure: no GPU, driver or disk."""
