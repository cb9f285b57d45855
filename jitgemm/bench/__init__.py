"""Races jitgemm against other libraries, which it reaches through torch."""
