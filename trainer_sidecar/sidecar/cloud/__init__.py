"""Asks the cloud's metadata service for notices. Its address comes only from the environment: there is no default."""
