"""The settings that canter chooses where the user has not, and what it measures to do so."""
