"""What runs inside the user's own Python processes. This folder comes first on their PYTHONPATH."""
