"""This folder is first on the PYTHONPATH of the user's processes, so it holds nothing but `sitecustomize`."""
